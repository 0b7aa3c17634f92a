# NOT RUN with Baton: no GPU has been available. The settings are those of
# Raibows/CREAM for Llama 3 8B. Run gpu_sft.yaml first.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/cream-gpu
model: ./runs/sft-gpu
iterations: 3  # *
data: {train: prompts.jsonl, max_prompt_tokens: 2048}
generate: {samples_per_prompt: 5, max_new_tokens: 768, temperature: 0.8, top_p: 0.95}
score:
  scorers: [{kind: implicit, reference: meta-llama/Meta-Llama-3-8B-Instruct}]
  min_tokens: 5
build: {consistency: kendall}
train:
  algorithm: dpo
  consistency_method: consistency_avg
  reference: previous
  beta: 0.1
  learning_rate: 1.0e-6
  batch_size: 32
  max_length: 2048
  weight_decay: 0.01
  state: reset
  schedule: cosine
  warmup_steps: 20  # * about a tenth of a round of 7,000 prompts
  processes: 8
  zero_stage: 2
