"""A made-up encyclopedia of gliders, and a scripted stand-in for a model that reads it."""

import json
import random
import re

_RNG = random.Random(1)
_WORDS = sorted(
    {
        "".join(_RNG.choice("bdgklmnprtvz") + _RNG.choice("aiou") for _ in range(4))
        for _ in range(150)
    }
)
_RNG.shuffle(_WORDS)
_NAMES = (each.title() for each in _WORDS)
GLIDERS = {next(_NAMES): f"{next(_NAMES)} {next(_NAMES)}" for _ in range(24)}
"""Each glider's designer."""
TRAINERS = {next(_NAMES): glider for glider in GLIDERS}
"""The glider that each trainer is based on."""
LANDS = {glider: next(_NAMES) for glider in GLIDERS}


def entry(name, text):
    return f"<title>{name} | Encyclopedia of Flight</title><h1>{name}</h1><p>{text}</p>"


def pages():
    texts = {
        e: f"A glider for the hills of {LANDS[e]}, designed by {by}." for e, by in GLIDERS.items()
    }
    texts |= {e: f'A trainer based on <a href="/{on}">{on}</a>.' for e, on in TRAINERS.items()}
    listed = "".join(f'<li><a href="/{each}">{each}</a>' for each in texts)
    found = {f"/{name}": entry(name, text) for name, text in texts.items()}
    return found | {"/": f"<title>Encyclopedia of Flight</title><h1>Contents</h1><ul>{listed}</ul>"}


def completion(content, tokens=50):
    text = content if isinstance(content, str) else json.dumps(content)
    return json.dumps(
        {"choices": [{"message": {"content": text}}], "usage": {"total_tokens": tokens}}
    )


def prompt_of(seen):
    return json.loads(seen.body)["messages"][-1]["content"]


def ask(statement):
    if found := re.fullmatch(r"(\w+) was designed by ___\.", statement):
        return f"Who designed {found[1]}?"
    return f"Which glider is {statement.split()[0]} based on?"


def solve(question, passages):
    """Follows the question through the passages, and knows nothing else."""
    bases = dict(re.findall(r"(\w+): A trainer based on (\w+)", passages))
    designers = dict(re.findall(r"(\w+): A glider .* designed by (\w+ \w+)", passages))
    [name] = re.findall(r"(?<= )[A-Z]\w+", question)
    name = bases.get(name) if "based on" in question else name
    answer = designers.get(name) if question.startswith("Who") else name
    return [answer or "Nobody"]


def model(ask=ask, solve=solve):
    def reply(seen):
        prompt = prompt_of(seen)
        passages, found, question = prompt.rpartition("Question: ")
        if found:
            return completion({"answers": solve(question, passages)})
        if seed := re.search(r"Concept: (.*)$", prompt):
            return completion({"concepts": [e for e, land in LANDS.items() if land in seed[1]]})
        return completion({"question": ask(prompt)})

    return reply
