"""Teach SmolLM2-135M-Instruct to use a calculator for additions that it cannot compute by itself."""

import random
import re

import rlmods
from rlmods.envs import Tools


def calculator(expression: str) -> int:
    """Adds numbers."""
    return sum(int(term) for term in expression.split("+"))


def score_answer(completions, answer):
    last_numbers = [re.findall(r"\d+", text)[-1:] for text in completions]
    return [number == [str(expected)] for number, expected in zip(last_numbers, answer, strict=True)]


def make_problem():
    expression = " + ".join(str(rng.randrange(100, 1000)) for _ in range(3))
    return {"prompt": f"What is {expression}?", "expression": expression, "answer": calculator(expression)}


def make_demonstration(row, uses_tool):
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": row["expression"]}}}
    messages = [{"role": "user", "content": row["prompt"]}]
    if uses_tool:
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(row["answer"])}]
    messages.append({"role": "assistant", "content": f"It is {row['answer']}."})
    return {"messages": messages, "tools": tools.schemas}


rng = random.Random(0)
tools = Tools([calculator])

# SFT demonstrates the tool-call format in one third of the chats. RL then learns that calls increase the reward.
chats = [make_demonstration(make_problem(), uses_tool=index % 3 == 0) for index in range(256)]
sft = rlmods.train("HuggingFaceTB/SmolLM2-135M-Instruct", chats, recipe="sft", optimizer={"lr": 1e-4}, save_every=0)

trainer = rlmods.train(
    sft.policy,
    [make_problem() for _ in range(100)],
    tools=tools,
    reward_fn=score_answer,
    eval_dataset=[make_problem() for _ in range(100)],
    steps=14,
    prompts_per_step=4,
    max_new_tokens=48,
    max_turns=2,
    optimizer={"lr": 1e-5},
)
for title, metrics in {"Before": trainer.metrics[0], "After": trainer.metrics[-1]}.items():
    print(f"{title} RL: {metrics['eval/pass@1']:.0%} accuracy, {metrics['eval/tool_calls']:.2f} tool calls per problem")
