# NOT RUN with Baton: no GPU has been available. The settings are those of
# the PPO baseline in mansicer/Q-Adapter, with the defaults of TRL 0.11.
# Lines marked * are Baton's own choices. Put your data and models where the paths point.
run_dir: runs/ppo-gpu
model: meta-llama/Llama-3.1-8B-Instruct
iterations: 500
data: {train: prompts.jsonl, max_prompt_tokens: 512, prompts_per_iteration: 128}
generate: {samples_per_prompt: 1, max_new_tokens: 128, temperature: 1.0}  # *
score:
  scorers: [{kind: reward_model, model: ./reward-model}]
train:
  algorithm: ppo
  lora: {rank: 8, alpha: 16}
  kl_coef: 0.2
  kl_target: 6
  kl_horizon: 10000
  gae_lambda: 0.95
  value_coef: 0.1
  learning_rate: 3.0e-4
  batch_size: 128
  epochs: 4
  max_grad_norm: 0
