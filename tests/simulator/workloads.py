"""Small workloads, made on the spot."""

import json
import random


def episode(group, *turns, prompt=100):
    keys = ("output_tokens", "observation_tokens", "tool_seconds")
    return {
        "group": group,
        "prompt_tokens": prompt,
        "turns": [dict(zip(keys, turn, strict=True)) for turn in turns],
    }


def write(path, episodes):
    path.write_text("\n".join(map(json.dumps, episodes)))
    return str(path)


def long_tailed(path):
    rng = random.Random(0)

    def turns():
        count = min(30, int(rng.paretovariate(1.1)))
        return [(rng.randint(100, 700), 900, rng.expovariate(1 / 20)) for _ in range(count)]

    return write(path, [episode(number // 4, *turns(), prompt=9000) for number in range(200)])
