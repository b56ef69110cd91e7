# What do code in the mixture and gist attention each do to a small model?
name: quickstart
sources:
  text: builtin:prose      # State of the Union addresses
  code: builtin:python     # the interpreter's standard library
tokenizer: {kind: bpe, vocab_size: 1024, sample_bytes: 1M}
mixture:
  shares: {code: 0, text: rest}
  tokens: 100k
recipe: muon               # no convolution, which would widen the gist arms' window
model:
  size: tiny
  context: 256
  attention: {kind: gist, ratio: 4, window: 32}
train: {batch: 4}
evals: [{task: bpb, max_bytes: 64k}]
vary:
  mixture.shares.code: [0, 0.5]
  model.attention: [full, gist]
seeds: 3
analysis: {variance: pooled, within: {bpb/text: 0.05, bpb/code: 0.05}}   # fixed before any run
compute: {checkpoint_every: 50}
