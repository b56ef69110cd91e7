"""The correct answer's loss in bits per byte."""

import math
from typing import Literal

from mixlab.evals.item_metrics.metric import ItemMetric, ScoredItem


class BitsPerByte(ItemMetric):
    """This is the correct answer's loss in bits divided by its bytes, averaged over the items. It
    tells small models apart, and needs no generated answer."""

    kind: Literal["bits_per_byte"] = "bits_per_byte"

    def score(self, item: ScoredItem) -> float | None:
        if not item["bytes"]:
            return None
        bits = -item["logprobs"][item["answers"].index(item["answer"])] / math.log(2)
        return float(bits / item["bytes"])
