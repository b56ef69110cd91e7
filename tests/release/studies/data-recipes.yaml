# Does it matter how documents are packed, and does code need its names?
name: data-recipes
sources:
  text: builtin:prose
  code: {path: code.jsonl, clean: true}
tokenizer: {kind: bpe, vocab_size: 1024, sample_bytes: 2M}
mixture: {shares: {code: 0.5, text: rest}, tokens: 400k}
model: {size: tiny, context: 256}
train: {batch: 4, lr: 1.5e-3}   # at twice this rate, some seeds stall
evals: [{task: bpb, max_bytes: 128k}]
vary:
  sources.code.transforms: [none, identifiers]
  packing: [concatenate, best_fit, splice]
seeds: 3
