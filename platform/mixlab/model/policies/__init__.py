"""KV cache policies, which compress a full-attention model's cache. Register a new one here."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from mixlab.model.policies.chunkkv import ChunkKV
from mixlab.model.policies.policy import Policy
from mixlab.model.policies.quantized import Quantized
from mixlab.model.policies.random_control import RandomControl
from mixlab.model.policies.snapkv import SnapKV
from mixlab.model.policies.streaming import Streaming
from mixlab.settings import Family

POLICIES: Family[Policy] = Family("policies", SnapKV, ChunkKV, Streaming, RandomControl, Quantized)

AnyPolicy = Annotated[SerializeAsAny[Policy], BeforeValidator(POLICIES.parse)]
