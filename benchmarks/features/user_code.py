"""The reward and the agents that the feature benchmark passes to rlmods. Run as a script, it is an agent program."""

import json
import os
import sys
import zlib
from pathlib import Path


def score_hash(completions):
    return [zlib.crc32(text.encode()) % 100 / 100 for text in completions]


async def run_agent(row, endpoint):
    import openai

    async with openai.AsyncOpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        messages = [{"role": "user", "content": row["prompt"]}]
        response = await client.chat.completions.create(model=endpoint.model, messages=messages)
    return score_hash([response.choices[0].message.content])[0]


def run_agent_program():
    from urllib.request import Request, urlopen

    body = {"model": "policy", "messages": [{"role": "user", "content": json.load(sys.stdin)["prompt"]}]}
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "Content-Type": "application/json"}
    with urlopen(
        Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        text = json.load(reply)["choices"][0]["message"]["content"]
    Path(os.environ["RLMODS_REWARD_FILE"]).write_text(str(score_hash([text])[0]), encoding="utf-8")


if __name__ == "__main__":
    run_agent_program()
