"""Which training documents made a completion likelier: EK-FAC, and its two baselines."""
