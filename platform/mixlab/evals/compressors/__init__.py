"""Prompt compressors, which shorten an item's context. Register a new one in `COMPRESSORS`."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from mixlab.evals.compressors.compressor import Compressor
from mixlab.evals.compressors.longcodezip import LongCodeZip
from mixlab.settings import Family

COMPRESSORS: Family[Compressor] = Family("compressors", LongCodeZip)

AnyCompressor = Annotated[SerializeAsAny[Compressor], BeforeValidator(COMPRESSORS.parse)]
