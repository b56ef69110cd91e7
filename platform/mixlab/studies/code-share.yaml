# What does code in pretraining do to language tasks? After Petty et al. (arXiv 2409.04556).
name: code-share
sources:
  text: builtin:prose
  code: builtin:python
tokenizer: {kind: bpe, vocab_size: 2048, sample_bytes: 4M}
mixture: {shares: {code: 0, text: rest}, tokens: 200k}
recipe: speedrun
model: {size: tiny, context: 256}
train: {batch: 4}
evals:
  - {task: bpb, max_bytes: 100k}
  - task: cogs-vf
    finetune: {steps: 250, batch: 16, lr: 6e-3, optimizer: muon, lr_scales: {embeddings: 20, output: 2}}
    limit: 30         # of each of the 21 cases
    max_tokens: 120
    metrics: bits_per_byte
  - task: {kind: splits, path: passivization, train: test, test: dev}   # 10,000 pairs are plenty here
    finetune: {steps: 120, batch: 16, lr: 6e-3, optimizer: muon, lr_scales: {embeddings: 20, output: 2}}
    limit: 100
    metrics: bits_per_byte
  - {task: blimp-12, name: blimp, limit: 200, metrics: bits_per_byte}
  - {task: bigbench, limit: 50, context: 768, metrics: bits_per_byte}
  - {task: arithmetic, limit: 200, metrics: bits_per_byte}
  - {task: qa-wikidata, limit: 500, metrics: bits_per_byte}
arms:
  - name: competitive   # code takes the place of text
    vary: {mixture.shares.code: [0, 0.25, 0.5, 0.75]}
  - name: additive      # code comes on top of the same text
    set: {mixture.hold: text}
    vary: {mixture.shares.code: [0, 0.5]}
    baseline: additive
  - name: control       # as many tokens as `additive`, all of them text
    like: additive
    set: {mixture.replace: {code: text}}
    baseline: additive
seeds: 3
analysis: {variance: pooled}
compute: {checkpoint_every: 500}

scales:
  # Does the effect of a quarter of code hold as the models grow?
  ladder:
    analysis: {}
    tokenizer: bytes
    evals: [{task: bpb, max_bytes: 100k}]
    arms: []
    vary: {mixture.shares.code: [0, 0.25]}
    ladder: {sizes: [25k, 50k, 100k, tiny], tokens_per_parameter: 10}
  # The paper's budgets, shares and seeds. Its code is the Pile's, for which this corpus stands in.
  paper:
    recipe: null
    analysis: {}
    sources:
      text: hf://datasets/allenai/c4/en/c4-train.*.json.gz
      code: {path: hf://datasets/codeparrot/github-code-clean/data, field: code}
    tokenizer: {kind: bpe, vocab_size: 32000, sample_bytes: 1B}
    mixture.tokens: 132B
    model: {layers: 24, width: 1024, heads: 16, ffn: 2816, context: 1024}
    train: {batch: 400, lr: 6e-4}
    evals:
      - bpb
      - {task: cogs, finetune: &finetune {steps: 10k, batch: 128, lr: 1e-4}}
      - {task: cogs-vf, finetune: *finetune}
      - {task: passivization, finetune: *finetune}
      - blimp
      - bigbench
      - arithmetic
      - qa-wikidata
    arms:
      - name: competitive
        vary: {mixture.shares.code: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
      - name: additive
        set: {mixture.hold: text}
        vary: {mixture.shares.code: [0, 0.1, 0.2, 0.3, 0.4, 0.5]}
        baseline: additive
      - {name: control, like: additive, set: {mixture.replace: {code: text}}, baseline: additive}
    seeds: 5
    compute: {workers: 16, device: cuda, checkpoint_every: 2000}
