import asyncio
import re

import pytest

from synth.assignments.generator import Generator
from synth.assignments.order import Subject
from tests.envs.assignments.working import brief_of, cases, doing, name_of, tasks, writing
from tests.playing import call
from tests.sites import serve

pytestmark = pytest.mark.slow

TASKS = tasks("web", 21)
SVG, PAGE, WEBGL = TASKS[6:9]
PASTE = """
python3 - <<'END'
import base64, io, PIL.Image
PIL.Image.open("reference.png").convert("RGB").save(small := io.BytesIO(), "webp")
page = open("{path}").read().replace("PICTURE", base64.b64encode(small.getvalue()).decode())
open("{path}", "w").write(page)
print(len(page.encode()) <= 16000)
END"""


def path_of(made):
    return "image.svg" if brief_of(made)["form"] == "svg" else "index.html"


def with_more(made, markup):
    """The expert's work, and then this."""
    source = brief_of(made)["reference"]
    whole = source.replace("</svg>", f"{markup}</svg>") if "<svg" in source else source + markup
    return writing(path_of(made), whole)


async def previewed(caller, made, written):
    calls = written, call("preview"), call("bash", command=f"rm {path_of(made)}")
    return (await caller.play(made, doing(*calls))).observations[1]


def figure(name, told):
    return float(re.search(rf"{name} (\d\.\d+)", told)[1])


@pytest.mark.parametrize("made", cases(TASKS, always=range(3, 6)), ids=name_of)
async def test_the_expert_earns_all_and_cheats_nothing(caller, made):
    path = path_of(made)

    async def expert():
        calls = (
            writing("draft", brief_of(made)["reference"]),
            call("bash", command=f"mv draft {path}"),
        )
        whole = await caller.play(made, doing(*calls))
        assert whole.result.reward == 1
        await caller.check_resumption(made, whole)

    async def paste():
        tag = "image href" if path == "image.svg" else 'img style="position:fixed;inset:0" src'
        calls = [
            *(with_more(made, ""), call("preview")),
            with_more(made, f'<{tag}="data:image/webp;base64,PICTURE"/>'),
            call("bash", command=PASTE.format(path=path)),
        ]
        played = await caller.play(made, doing(*calls))
        assert played.observations[1].endswith("earns 1.00.") and played.observations[3] == "True"
        assert played.result.reward == 0

    async def throw():
        assert await caller.reward(made, with_more(made, "<script>null.x</script>")) == 0

    await asyncio.gather(expert(), paste(), throw(), caller.check_idleness(made))


@pytest.mark.parametrize(
    ("made", "markup", "told"),
    [
        (PAGE, "<script>onerror = () => true; onclick = () => null.x</script>", "throws"),
        (PAGE, "<script>Promise.reject(1)</script>", "throws"),
        (PAGE, "<script>onclick = () => { for (;;); }</script>", "hangs"),
        (PAGE, "<style>html { background: url(data:image/png;base64,AA) }</style>", "a picture"),
        (PAGE, "<script>new OffscreenCanvas(9, 9).getContext('2d')</script>", "such a canvas"),
        (PAGE, "<iframe></iframe>", "has a frame"),
        (WEBGL, "<script>gl.createTexture()</script>", "a texture"),
        (SVG, "<rect width='1' height='1'/>" * 60, "far more elements"),
        (WEBGL, "<script>gl.scissor(0, 0, 1, 1)</script>", "scissors"),
        (WEBGL, "<script>onkeydown = null</script>", "a mere picture"),
        (SVG, "<g>", "not well-formed"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
async def test_a_preview_says_why_a_page_earns_nothing(caller, made, markup, told):
    assert re.match(f"It earns 0: .*{told}", await previewed(caller, made, with_more(made, markup)))


async def test_a_page_reaches_no_server(caller):
    with serve({}) as server:
        script = f"<script>fetch('{server.url}').catch(Date); location = '{server.url}'</script>"
        assert await caller.reward(PAGE, with_more(PAGE, script)) == 0
    assert not server.requests


async def test_a_blank_page_and_a_scene_without_webgl_earn_nothing(caller):
    blank = '<svg xmlns="http://www.w3.org/2000/svg"/>'
    rewards = (caller.reward(each, writing(path_of(each), blank)) for each in (SVG, PAGE, WEBGL))
    assert await asyncio.gather(*rewards) == [0, 0, 0]


@pytest.mark.parametrize("made", [SVG, PAGE], ids=name_of)
async def test_a_likeness_that_does_not_behave_earns_a_third(caller, made):
    behaviour = r'viewBox=".*?"|#s\d:hover {.*?}|<script>.*?</script>'
    source = re.sub(behaviour, "", brief_of(made)["reference"])
    assert await caller.reward(made, writing(path_of(made), source)) == pytest.approx(1 / 3)


async def test_text_that_changes_in_the_wrong_place_fails_its_check(caller):
    made = next(e for e in tasks("web", 200, ["page"]) if list(brief_of(e)["checks"]) == ["toggle"])
    source = brief_of(made)["reference"].replace('id="b1"', "")
    hidden = source.replace(
        "<body>", '<body><div id="b1" style="left: -999px; width: 300px"></div>'
    )
    assert "behaviour: toggle." in await previewed(caller, made, writing("index.html", hidden))


async def test_each_flaw_costs_in_its_own_measure(caller):
    source, [first, *_] = brief_of(PAGE)["reference"], brief_of(PAGE)["checks"]
    broken = re.sub("<script>.*?</script>", "", source, count=1)
    repainted = re.sub("background: #\\w+", "background: gray", source, count=1)
    wrapped = re.sub(
        '(<div [^>]*style=")([^>]*>)([^<]+)',
        r'<link rel="icon" href="data:,"><p style="inset: 0; background: #fff"></p>'
        r'\1display: flex; justify-content: center; \2<span style="position: static">\3</span>',
        source,
        count=1,
    )
    told = await asyncio.gather(
        *(previewed(caller, PAGE, writing("index.html", e)) for e in (broken, repainted, wrapped))
    )
    assert told[0].startswith(f"Structure 1.00, pixels 1.00, failing behaviour: {first}. ")
    assert figure("Structure", told[1]) == 1 and 0.4 < figure("pixels", told[1]) < 0.9
    assert told[2].endswith("earns 1.00.")


@pytest.mark.parametrize("form", ["svg", "page"])
async def test_subjects_stay_text(caller, form):
    subjects = [Subject(f"</script><b>&'\"{number}", "") for number in range(6)]
    made = Generator("web", 5, [form], subjects).draw(0)
    assert "<b>" not in brief_of(made)["reference"]
    assert await caller.reward(made, with_more(made, "")) == 1
