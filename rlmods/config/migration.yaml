# The option names of other libraries. `MigrationEntry` in migration.py documents the keys.
TRL:
  # The model and the data.
  - names: model_name_or_path
    use: "`model`"
  - names: teacher_model_name_or_path
    use: "`teacher`"
  - names: ref_model
    use: "`reference`"
  - names: processing_class
    use: "the argument `tokenizer` of `rlmods.train`"
  - names: args config
    use: keyword arguments, or a YAML file
    note: The command takes the file's path without a flag.
  - names: train_dataset dataset_name dataset_config dataset_train_split
    use: "`data`"
    note: A Hub dataset is `name:subset@split`.
  - names: dataset_test_split
    use: "`eval_data`"
  - names: dataset_streaming
    use: "`streaming`"
  - names: dataset_text_field
    use: "`columns.text`"
  - names: shuffle_dataset
    use: "`prompt_order`"
    note: Offline data is always shuffled.
  - names: chat_template_path
    use: "`chat_template`"
  - names: max_length
    use: "`max_tokens`"
    note: The default is the context length, not 1,024. A longer row is an error unless `overlong=truncate` is set.
  - names: max_prompt_length
    use: "`max_prompt_tokens`"
  - names: truncation_mode
    use: "`overlong`"
  - names: assistant_only_loss completion_only_loss
    note: Only completions and assistant messages are targets.
  - names: reward_funcs
    use: "`reward`"
    note: To run the functions unchanged, wrap them in `rlmods.envs.TRLReward`.
  - names: environment_factory
    use: "`tools` or `transforms`"
    note: A tool can have an `episode` parameter, and a `Dialogue` is a transform.

  # Batch sizes and the length of a run.
  - names: num_generations
    use: "`group_size`"
  - names: per_device_train_batch_size gradient_accumulation_steps
    recipes: sft dpo kto orpo simpo reward_model prm
    use: "`batch_size`"
    note: It is the total over all devices and accumulation steps. `micro_batch_tokens` limits the memory.
  - names: per_device_train_batch_size gradient_accumulation_steps
    use: "`prompts_per_step`"
    note: >-
      It is the total over all devices and accumulation steps, which for GRPO and RLOO is divided by `num_generations`.
      `micro_batch_tokens` limits the memory.
  - names: generation_batch_size steps_per_generation
    use: "`prompts_per_step` and `minibatch_size`"
    note: The first is TRL's generation batch divided by `num_generations`, and the second its completions per update.
  - names: num_iterations
    use: "`passes`"
  - names: max_steps
    use: "`steps`"
    note: It counts sampled batches, not optimizer updates.
  - names: num_train_epochs
    use: "`epochs`"
    note: The default is 100 steps online or 1 epoch offline, not 3 epochs.

  # Sampling.
  - names: max_completion_length
    use: "`max_new_tokens`"
    note: The default is 256, not 512. It limits each turn, and `max_tokens` the episode.
  - names: max_tool_calling_iterations
    use: "`max_turns`"
    note: It counts completions, so add 1.
  - names: generation_kwargs
    use: "`temperature`, `top_k`, `top_p` and `stop`"
  - names: use_vllm
    use: "`sampler=vllm`"
  - names: vllm_mode vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_device
    use: "`share_devices` or `replicas`"
    note: rlmods starts the engines itself.
  - names: vllm_tensor_parallel_size
    use: "`replica_devices`"
  - names: vllm_gpu_memory_utilization
    use: "`vllm.gpu_memory_utilization`"
  - names: vllm_max_model_length
    use: "`vllm.max_model_len`"

  # The objective.
  - names: beta
    recipes: dpo online_dpo kto orpo simpo
    use: "`algorithm.beta`"
  - names: beta
    recipes: distill
    note: The loss is the reverse KL divergence, which is TRL's `beta=1`.
  - names: beta
    use: "`kl_coef`"
  - names: use_bias_correction_kl
    use: "`algorithm.kl_estimator`"
    note: True is the default `k3_ratio`, and false is `k3`.
  - names: epsilon
    use: "`algorithm.clip_low` and `algorithm.clip_high`"
  - names: epsilon_high
    use: "`algorithm.clip_high`"
    note: For CISPO, TRL's value is the cap itself, so 5 becomes 4.
  - names: delta
    use: "`algorithm.dual_clip`"
  - names: loss_type
    recipes: dpo online_dpo
    use: "`algorithm.loss_type`"
    note: It is `sigmoid` or `ipo`.
  - names: loss_type
    recipes: kto
    use: "`algorithm.kl_baseline=false` for apo_zero_unpaired"
  - names: loss_type
    use: "`recipe` or `algorithm.reducer`"
    note: >-
      TRL's default `dapo` is `recipe=grpo`, its `grpo` is `algorithm.reducer=sequence_mean`, its `dr_grpo` is
      `algorithm.reducer=constant_length`, and its `cispo`, `sapo` and `simpo` are recipes.
  - names: sapo_temperature_pos sapo_temperature_neg
    use: "`algorithm.tau_positive` and `algorithm.tau_negative`"
    note: They are options of `recipe=sapo`.
  - names: score_centering
    use: "`algorithm.score_centering`"
  - names: num_sampler_logprobs
    use: "`top_log_probs`"
  - names: multi_objective_aggregation
    use: "`recipe=gdpo` for normalize_then_sum"
  - names: scale_rewards
    use: "`recipe`"
    note: >-
      `group` is `recipe=grpo`, and `none` is `recipe=dr_grpo` with `algorithm.reducer=token_mean`. `batch` has no
      equivalent.
  - names: importance_sampling_level
    use: "`recipe=gspo` for the sequence level"
    note: It clips at 3e-4 and 4e-4 and uses the sequence mean, whereas TRL keeps 0.2 and the token mean.
  - names: mask_truncated_completions
    use: "`algorithm.drop_truncated`"
  - names: vllm_importance_sampling_correction vllm_importance_sampling_mode
    use: "`algorithm.correction`"
    note: It is token-level, and is off unless `fp8` or `max_staleness` is set.
  - names: label_smoothing
    use: "`algorithm.label_smoothing`"
    note: Unlike in TRL, it applies to the `sigmoid` loss.
  - names: desirable_weight undesirable_weight
    use: "`algorithm.desirable_weight` and `algorithm.undesirable_weight`"
  - names: simpo_gamma
    use: "`algorithm.margin`"
    note: It is an option of `recipe=simpo`.
  - names: cpo_alpha
    note: "`recipe=simpo` has no SFT term, which is TRL's `cpo_alpha=0`."
  - names: precompute_ref_log_probs
    note: DPO caches the reference log-probs by default.
  - names: center_rewards_coefficient
    use: "`algorithm.centre_coef`"

  # The optimizer and LoRA.
  - names: learning_rate
    use: "`optimizer.lr`"
  - names: lr_scheduler_type
    use: "`optimizer.schedule`"
    note: The default is constant, not linear.
  - names: warmup_steps warmup_ratio
    use: "`optimizer.warmup_steps` or `optimizer.warmup_ratio`"
    note: They count sampled batches, not optimizer updates.
  - names: optim
    use: "`optimizer.name`"
    note: It is `adamw`, `adamw_8bit` or `muon`.
  - names: weight_decay
    use: "`optimizer.weight_decay`"
  - names: adam_beta1 adam_beta2
    use: "`optimizer.betas`"
  - names: adam_epsilon
    use: "`optimizer.eps`"
  - names: max_grad_norm
    use: "`optimizer.max_grad_norm`"
  - names: peft_config use_peft
    use: "`lora.rank`, `lora.alpha` and `lora.targets`"
    note: By default, alpha is twice the rank and all linear layers are targets, unlike in peft.
  - names: lora_r
    use: "`lora.rank`"
  - names: lora_alpha
    use: "`lora.alpha`"
  - names: lora_target_modules
    use: "`lora.targets`"
  - names: lora_dropout disable_dropout
    note: Dropout is always disabled.

  # Devices and memory.
  - names: bf16 fp16 dtype
    use: "`precision`"
  - names: load_in_4bit load_in_8bit bnb_4bit_quant_type quantization_config
    use: "`quantization=nf4` or `quantization=int8`"
    note: It needs `lora.rank`.
  - names: use_cpu
    use: "`device=cpu`"
  - names: torch_compile
    use: "`compile`"
  - names: use_liger_kernel attn_implementation
    use: "`kernels`"
  - names: activation_checkpointing gradient_checkpointing_kwargs
    use: "`gradient_checkpointing`"
  - names: activation_offloading
    use: "`offload_activations`"
  - names: fsdp fsdp_config deepspeed
    use: "`workers`"
    note: It is the number of FSDP2 processes.
  - names: packing padding_free pad_to_multiple_of per_device_eval_batch_size
    note: Rows are packed into micro-batches of `micro_batch_tokens`.
  - names: remove_unused_columns
    note: A reward function receives the columns that its parameters name.

  # Evaluation, logging and saving.
  - names: eval_steps eval_strategy eval_on_start
    use: "`eval_every`"
    note: With `eval_data`, the first and the last step are always evaluated.
  - names: num_generations_eval
    use: "`eval_samples`"
  - names: report_to
    use: "`logger`"
  - names: logging_steps logging_strategy logging_first_step log_on_each_node
    note: Every step is logged once.
  - names: log_completions num_completions_to_print
    use: "`log_samples_every`"
  - names: disable_tqdm
    use: "`progress=false`"
  - names: run_name
    use: "`output_dir`"
    note: Loggers name a run after its directory.
  - names: save_steps save_strategy
    use: "`save_every`"
  - names: save_total_limit
    use: "`keep_checkpoints`"
  - names: resume_from_checkpoint
    use: "`resume=true`"
  - names: load_best_model_at_end metric_for_best_model greater_is_better
    use: "`keep_best` and `keep_best_mode`"
  - names: push_to_hub hub_model_id
    use: "`push_to_hub=namespace/name`"
    note: Its value is the repository, not a boolean.
  - names: hub_private_repo
    use: "`hub_private`"
  - names: >-
      min_p repetition_penalty sync_ref_model ref_model_mixup_alpha ref_model_sync_steps top_entropy_quantile
      use_adaptive_entropy reward_clip_range router_aux_loss_coef model_init_kwargs trust_remote_code use_dora
      use_rslora neftune_noise_alpha dataset_num_proc dataloader_num_workers dataloader_pin_memory tf32
      off_policy_mask_threshold

verl:
  # The model, the data and the reward.
  - names: model.path
    use: "`model`"
  - names: critic.model.path
    use: "`critic`"
    note: Without it, `ppo` adds a value head to the policy.
  - names: data.train_files
    use: "`data`"
    note: The same Parquet files load.
  - names: data.val_files
    use: "`eval_data`"
  - names: data.prompt_key
    use: "`columns.prompt`"
  - names: data.image_key
    use: "`columns.images`"
  - names: data.shuffle
    use: "`prompt_order`"
  - names: data.seed rollout.seed
    use: "`seed`"
  - names: data.apply_chat_template_kwargs
    use: "`chat_template_kwargs`"
  - names: data.max_prompt_length
    use: "`max_prompt_tokens`"
  - names: data.filter_overlong_prompts data.truncation
    use: "`overlong=drop` or `overlong=truncate`"
  - names: data.reward_fn_key
    use: "`tasks`"
    note: Define one task for each data source.
  - names: reward.custom_reward_function custom_reward_function
    use: "`reward=file.py:name`"
    note: The function scores a list of completions, not one.
  - names: reward.reward_model.model_path reward_model.model.path
    use: "`reward`"

  # Batch sizes and the length of a run.
  - names: data.train_batch_size
    use: "`prompts_per_step`"
    note: The default is 8, not 1,024.
  - names: rollout.n
    use: "`group_size`"
    note: The default is 8, not 1.
  - names: actor.ppo_mini_batch_size
    use: "`minibatch_size`"
    note: It counts completions, not prompts, so multiply by the group size.
  - names: actor.ppo_epochs
    use: "`passes`"
  - names: >-
      actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size_per_gpu actor.use_dynamic_bsz
      rollout.log_prob_micro_batch_size_per_gpu ref.log_prob_micro_batch_size_per_gpu
    use: "`micro_batch_tokens`"
    note: It counts tokens, and is automatic by default.
  - names: trainer.total_epochs
    use: "`epochs`"
  - names: trainer.total_training_steps
    use: "`steps`"

  # Sampling.
  - names: data.max_response_length rollout.response_length
    use: "`max_new_tokens`"
    note: It limits each turn, and `max_tokens` the episode.
  - names: rollout.temperature rollout.top_k rollout.top_p
    use: "`temperature`, `top_k` and `top_p`"
  - names: rollout.name
    use: "`sampler`"
  - names: rollout.gpu_memory_utilization
    use: "`vllm.gpu_memory_utilization`"
  - names: rollout.engine_kwargs.vllm
    use: "`vllm`"
  - names: rollout.multi_turn.enable rollout.multi_turn.tool_config_path
    use: "`tools`"
  - names: rollout.multi_turn.max_assistant_turns
    use: "`max_turns`"
  - names: rollout.agent.agent_loop_config_path
    use: "`agent`"
    note: The agent calls an OpenAI or Anthropic client, and handles no token IDs.

  # The objective.
  - names: algorithm.adv_estimator
    use: "`recipe`"
    note: >-
      `gae` is `recipe=ppo`, whose `algorithm.lam` is 0.95, not 1. `grpo`, `rloo` and `gdpo` keep their names.
      `reinforce_plus_plus` is `recipe=reinforce_pp`, and its baseline is `algorithm.baseline=true`.
  - names: algorithm.norm_adv_by_std_in_grpo
    use: "`recipe=dr_grpo` with `algorithm.reducer=token_mean` for false"
  - names: algorithm.filter_groups
    use: "`recipe=dapo`"
    note: It also adds clip-higher and a length penalty.
  - names: actor.policy_loss.loss_mode
    use: "`recipe=gspo`, `recipe=cispo` or `recipe=sapo`"
  - names: actor.tau_pos actor.tau_neg
    use: "`algorithm.tau_positive` and `algorithm.tau_negative`"
  - names: actor.clip_ratio actor.clip_ratio_low actor.clip_ratio_high
    use: "`algorithm.clip_low` and `algorithm.clip_high`"
  - names: actor.clip_ratio_c
    use: "`algorithm.dual_clip`"
    note: It is off by default, not 3.
  - names: actor.loss_agg_mode
    use: "`algorithm.reducer`"
    note: >-
      `token-mean` is `token_mean`, `seq-mean-token-mean` is `sequence_mean`, and `seq-mean-token-sum-norm` is
      `constant_length`.
  - names: actor.entropy_coeff
    use: "`entropy_coef`"
  - names: actor.use_kl_loss actor.kl_loss_coef
    use: "`kl_coef`"
  - names: actor.kl_loss_type
    use: "`algorithm.kl_estimator`"
    note: "`low_var_kl` is `k3`, which verl also clamps at 10."
  - names: algorithm.use_kl_in_reward algorithm.kl_ctrl.kl_coef
    use: "`kl_coef`"
    note: Only `ppo` and `reinforce_pp` apply it to the reward.
  - names: algorithm.kl_ctrl.target_kl algorithm.kl_ctrl.horizon
    use: "`algorithm.kl_target` and `algorithm.kl_horizon`"
    note: The target is per completion, not per token.
  - names: algorithm.rollout_correction.rollout_is
    use: "`algorithm.correction`"
    note: It is token-level.
  - names: algorithm.rollout_correction.score_centering rollout.topk_log_probs
    use: "`algorithm.score_centering` and `top_log_probs`"
  - names: critic.cliprange_value
    use: "`algorithm.value_clip`"

  # The optimizer and LoRA.
  - names: actor.optim.lr
    use: "`optimizer.lr`"
  - names: actor.optim.weight_decay
    use: "`optimizer.weight_decay`"
    note: The default is 0, not 0.01.
  - names: actor.optim.betas
    use: "`optimizer.betas`"
  - names: actor.optim.lr_scheduler_type
    use: "`optimizer.schedule`"
  - names: actor.optim.lr_warmup_steps actor.optim.lr_warmup_steps_ratio
    use: "`optimizer.warmup_steps` or `optimizer.warmup_ratio`"
  - names: actor.optim.clip_grad actor.grad_clip
    use: "`optimizer.max_grad_norm`"
  - names: model.lora_rank model.lora_alpha model.target_modules
    use: "`lora.rank`, `lora.alpha` and `lora.targets`"

  # Devices and memory.
  - names: trainer.n_gpus_per_node trainer.nnodes
    use: "`workers`"
    note: It is the total over all nodes. verl colocates the sampler and the learner, which is `share_devices=true`.
  - names: rollout.tensor_model_parallel_size
    use: "`replica_devices`"
  - names: actor.ulysses_sequence_parallel_size
    use: "`parallel.sequence`"
  - names: model.enable_gradient_checkpointing
    use: "`gradient_checkpointing`"
  - names: model.enable_activation_offload
    use: "`offload_activations`"
  - names: actor.fsdp_config.optimizer_offload
    use: "`offload_optimizer`"
  - names: model.use_remove_padding
    note: Rows are packed into micro-batches of `micro_batch_tokens`.

  # Evaluation, logging and saving.
  - names: trainer.test_freq trainer.val_before_train
    use: "`eval_every`"
    note: With `eval_data`, the first and the last step are always evaluated.
  - names: rollout.val_kwargs.temperature
    use: "`eval_temperature`"
    note: The default is the training temperature, not 0.
  - names: rollout.val_kwargs.n
    use: "`eval_samples`"
  - names: trainer.logger
    use: "`logger`"
  - names: trainer.log_val_generations
    use: "`log_samples_every`"
  - names: trainer.project_name
    use: the environment variable WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME
  - names: trainer.experiment_name trainer.default_local_dir
    use: "`output_dir`"
    note: Loggers name a run after its directory.
  - names: trainer.save_freq
    use: "`save_every`"
  - names: trainer.max_actor_ckpt_to_keep
    use: "`keep_checkpoints`"
  - names: trainer.resume_mode
    use: "`resume=true`"
    note: A run does not resume by default.
