"""A stand-in for a judge's endpoint. It scores a result by a function of its text."""

import json
from contextlib import contextmanager

from tests.sites import serve
from tests.synth.test_models import completion, prompt_of


def material_of(seen):
    prompt = prompt_of(seen)
    return json.JSONDecoder().raw_decode(prompt, prompt.index("{"))[0]


@contextmanager
def judging(score=len, first_bonus=0, instead=lambda seen: None):
    def answer(seen):
        if (reply := instead(seen)) is not None:
            return reply
        if "rubric" not in (sft_data := material_of(seen)):
            return completion({"criteria": ["true", "clear"]})
        first, second = score(sft_data["first"]) + first_bonus, score(sft_data["second"])
        return completion({"notes": "Read.", "first": [first, 5], "second": [second, 5]})

    with serve(answer) as server:
        yield server
