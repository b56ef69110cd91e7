# When should code come, and how much? After Aryabumi et al. (arXiv 2408.10914).
name: code-phases
sources:
  text: builtin:prose
  code: builtin:python
  synthetic: {path: builtin:python, clean: true}   # only stands in for verified synthetic code
tokenizer: {kind: bpe, vocab_size: 2048, sample_bytes: 4M, sources: {text: 0.5, code: 0.5}}
mixture: {shares: {code: 0, text: rest}, tokens: 100k}
recipe: speedrun
model: {size: tiny, context: 512}
train: {batch: 2, final_lr: 1.2e-3}   # a tenth of the peak, from which the cooldowns fall
evals:
  - {task: bpb, max_bytes: 100k}
  - {task: piqa, limit: 300, metrics: bits_per_byte}              # reasoning
  - {task: arc-easy, limit: 300, metrics: bits_per_byte}
  - {task: qa-wikidata, limit: 500, metrics: bits_per_byte}       # knowledge
  - {task: humaneval, generate: false, metrics: bits_per_byte}    # code
primary: [bpb/text, piqa/bits_per_byte, arc-easy/bits_per_byte, qa-wikidata/bits_per_byte, humaneval/bits_per_byte]
arms:
  - name: proportion
    vary: {mixture.shares.code: [0, 0.25, 0.5, 0.75, 0.9, 1]}
  # Twice the budget: in one go, or as an initialisation and then continued pretraining.
  - {name: text, set: {mixture.tokens: 200k}, baseline: text}
  - {name: balanced, like: text, set: {mixture.shares.code: 0.5}, baseline: text}
  - name: balanced-then-text
    set:
      mixture.shares.code: 0.5
      phases.continued: {mixture: {shares: {code: 0.1, text: rest}, tokens: 100k}}
    baseline: text
  - {name: code-then-text, like: balanced-then-text, set: {mixture.shares.code: 1}, baseline: text}
  - name: cooldown
    like: balanced-then-text
    set:
      phases.cooldown:
        {from: continued, mixture: {shares: {text: 1}, tokens: 20k}, train: {schedule: linear, final_lr: 1e-6}}
    baseline: balanced-then-text
  - name: cooldown-with-code
    like: cooldown
    set: &with-code {phases.cooldown.mixture.shares: {code: 0.1, synthetic: 0.1, text: rest}}
    baseline: cooldown
  - name: quality
    set: {mixture.shares: {synthetic: 0, code: rest}}
    vary: {mixture.shares.synthetic: [0, 0.1]}
    baseline: quality
seeds: 3
analysis: {variance: pooled}
compute: {checkpoint_every: 500}

scales:
  # The paper's budgets, at about its smaller size. Its corpora are not public as it filtered them,
  # so these three stand in. It has one run an arm, which gives no interval.
  paper:
    sources:
      text: hf://datasets/HuggingFaceFW/fineweb/sample/350BT
      code: {path: hf://datasets/codeparrot/github-code-clean/data, field: code}
      synthetic: {path: hf://datasets/nvidia/OpenCodeInstruct/data, field: output}
    recipe: null
    analysis: {}
    tokenizer.vocab_size: 32000
    tokenizer.sample_bytes: 1B
    mixture.tokens: 200B
    model: {size: 400m, context: 8192}
    train: {batch: 512, lr: 6e-4}
    evals: [bpb, piqa, copa, arc-easy, arc-challenge, qa-wikidata, lambada, humaneval, mbpp]
    primary: []
    arms:
      - name: proportion
        vary: {mixture.shares.code: [0, 0.25, 0.5, 0.75, 0.9, 1]}
      - {name: text, set: {mixture.tokens: 400B}, baseline: text}
      - {name: balanced, like: text, set: {mixture.shares.code: 0.5}, baseline: text}
      - name: balanced-then-text
        set:
          mixture.shares.code: 0.5
          phases.continued: {mixture: {shares: {code: 0.1, text: rest}, tokens: 200B}, train: {lr: 6e-4, warmup: 2000}}
        baseline: text
      - {name: code-then-text, like: balanced-then-text, set: {mixture.shares.code: 1}, baseline: text}
      - name: cooldown
        like: balanced-then-text
        set:
          phases.cooldown:
            from: continued
            mixture: {shares: {text: 1}, tokens: 40B, max_epochs: 20}
            train: {schedule: linear, final_lr: 1e-6}
        baseline: balanced-then-text
      - {name: cooldown-with-code, like: cooldown, set: *with-code, baseline: cooldown}
      - name: quality
        set: {mixture.shares: {synthetic: 0, code: rest}, mixture.max_epochs: 20}   # synthetic code is scarce
        vary: {mixture.shares.synthetic: [0, 0.1]}
        baseline: quality
    compute: {workers: 64, device: cuda, checkpoint_every: 500}
