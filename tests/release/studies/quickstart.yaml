# What do code in the mixture and gist attention each do to a small model?
name: quickstart
sources:
  text: builtin:prose      # State of the Union addresses
  code: code.jsonl     # the interpreter's standard library
tokenizer: bytes
mixture:
  shares: {code: 0, text: rest}
  tokens: 200k
model:
  size: tiny
  context: 256
  attention: {kind: gist, ratio: 4, window: 32}
train: {batch: 4, lr: 3e-3}
evals: [{task: bpb, max_bytes: 64k}]
vary:
  mixture.shares.code: [0, 0.5]
  model.attention: [full, gist]
seeds: 3
compute: {checkpoint_every: 50}
