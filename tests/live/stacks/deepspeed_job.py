"""DeepSpeed, in each of its layouts."""

import deepspeed
import torch
import transformers
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
)
from scenarios import FOLDER, LATE, STEPS, Net, batch, begin, expect, loss_of, plant, tell

ACCUMULATION = 2
PRECISIONS = {
    "float32": {},
    "bfloat16": {"bf16": {"enabled": True}},
    "accumulate32": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "float16": {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}},
}


def configuration(stage, precision):
    zero = {"stage": stage, "reduce_bucket_size": 200, "stage3_param_persistence_threshold": 0}
    return PRECISIONS[precision] | {"zero_optimization": zero, "gradient_clipping": 0.0}


def start(run, stage, precision):
    begin(run)
    net = Net()
    groups = [{"params": [p for p in net.parameters() if p.dim() == dim]} for dim in (2, 1)]
    sizes = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": ACCUMULATION}
    optimizer = torch.optim.AdamW(groups, 3e-3)
    config = configuration(stage, precision) | sizes
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]


def train(engine, steps, bad_step=None):
    """Returns the last losses, and the last averaged gradient of one weight."""
    dtype, weight = engine.head.weight.dtype, engine.blocks[0].down.weight
    for step in steps:
        plant(step, bad_step)
        losses = []
        for part in range(ACCUMULATION):
            loss = loss_of(engine, batch(ACCUMULATION * step + part).to(dtype))
            losses.append(engine.backward(loss).item())
            if (step, part) == (steps[-1], ACCUMULATION - 1):
                gradient = safe_get_full_grad(weight).clone()
            engine.step()
    return losses, gradient


def healthy_and_resumed(stage, precision):
    run = f"zero{stage}-{precision}"
    engine = start(run, stage, precision)
    losses, gradient = train(engine, range(STEPS - 1))
    weight = engine.blocks[0].down.weight
    if stage > 0:
        expect(
            run,
            weight=safe_get_full_fp32_param(weight),
            gradient=gradient / (engine.optimizer.cur_scale if precision == "float16" else 1),
            optimizer=safe_get_full_optimizer_state(weight, "exp_avg"),
        )
    tell(run, losses=losses, skipped=engine.skipped_steps)
    train(engine, [STEPS - 1])
    engine.save_checkpoint(FOLDER / run)
    if precision != "float16":  # There a bad step is a routine overflow.
        engine = start(f"{run}-resumed", stage, precision)
        engine.load_checkpoint(FOLDER / run)
        train(engine, range(STEPS, STEPS + 4), STEPS + 2)


def with_its_own_watcher(stage):
    import healthpill

    engine = start(run := f"zero{stage}-explicit", stage, "bfloat16")
    with healthpill.watch(engine.module, engine.basic_optimizer, on_failure="raise") as watcher:
        train(engine, range(3))
        facts = {"was_sound": watcher.check()}
        try:
            train(engine, [3], bad_step=3)
        except healthpill.TrainingFailure as failure:
            facts |= {"raised": failure.diagnosis["origin"]["op"], "stayed_sound": watcher.check()}
        zero = engine.optimizer
        masters = (
            zero.fp32_partitioned_groups_flat
            if stage == 3
            else zero.single_partition_of_fp32_groups
        )
        masters[0].data[0] = torch.nan
        tell(run, is_sound=watcher.check(), **facts)


def skipping(stage):
    """Its twin never meets the bad batch."""
    import healthpill

    weights = []
    for run, steps in ((f"zero{stage}-twin", [0, 1, 3, 4]), (f"zero{stage}-skip", range(5))):
        engine = start(run, stage, "float32")
        with healthpill.watch(engine.module, engine.basic_optimizer, on_failure="skip"):
            train(engine, steps, bad_step=2)
        weight = engine.blocks[0].down.weight
        weights.append(safe_get_full_fp32_param(weight) if stage else weight)
    tell(run, is_like_twin=torch.equal(*weights))


def through_trainer(run, steps, resume):
    begin(run)
    config = configuration(3, "bfloat16") | {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    arguments = transformers.TrainingArguments(
        FOLDER / "trainer",
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=ACCUMULATION,
        save_steps=4,
        deepspeed=config,
        bf16=True,
        optim="adamw_torch",
        report_to="none",
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (64, 8))]
    transformers.Trainer(llama, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)


deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It is only slow on a CPU.
deepspeed.init_distributed("gloo")
for stage in (0, 1, 2, 3):
    for precision in ("float32", "bfloat16"):
        healthy_and_resumed(stage, precision)
    skipping(stage)
healthy_and_resumed(1, "accumulate32")
healthy_and_resumed(2, "float16")
for stage in (2, 3):
    train(start(f"zero{stage}-late", stage, "bfloat16"), range(LATE + 2), LATE)
    with_its_own_watcher(stage)
through_trainer("trainer", 4, resume=False)
through_trainer("trainer-resumed", 6, resume=True)
