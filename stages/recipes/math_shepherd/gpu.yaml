# NOT RUN with Baton: no GPU has been available. The settings are those of
# Math-Shepherd (arXiv 2312.08935), but with one model as generator, completer and PRM.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/prm-gpu
model: ./sft-model
data: {train: gsm8k_train.jsonl, eval_share: 0.02}  # *
generate: {samples_per_prompt: 15, max_new_tokens: 512}
score:
  scorers: [{kind: math}]
build:
  step_labels: {continuations: 8, separator: "\n", soft: false}
train:
  algorithm: prm
  after_error: keep
  learning_rate: 1.0e-6
  batch_size: 16  # *
  processes: 8    # *
  zero_stage: 3   # *
