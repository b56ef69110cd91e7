"""Documents end to end, in the order of the source."""

from typing import Literal

from mixlab.data.packers.packer import Packer


class Concatenate(Packer):
    """Cuts wherever a row ends, and never pads. Documents do not see each other."""

    kind: Literal["concatenate"] = "concatenate"
