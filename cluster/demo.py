"""The whole loop on embedded defaults: from a web site to a trained checkpoint."""

from cluster.feed import TaskFeed
from cluster.run import Runner
from rollouts.analysis.progress import Progress
from rollouts.base.durable import replacing
from rollouts.config.file import load_config
from rollouts.driver.preparation import prepare_start
from rollouts.store.run_dir import RunDir
from synth.graph.store import write_graph
from synth.graph_job import CrawlPlan
from synth.pydoc_site import serve_site
from synth.web.scope import scope_of

CONFIG = """\
# The demo's settings. Copy or change them, and start another run with `rollover run`.
seed = 0
updates = 8

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"

[cold_start]
steps = 6
batch_size = 6

[sampling]
max_turn_tokens = 12

[schedule]
groups_per_update = 6
group_size = 4

[kv]
device_bytes = 1_000_000_000
host_bytes = 2_000_000_000

[train]
learning_rate = 1.5e-5
micro_batch_tokens = 512
free_memory = true

[[tasks]]
graph = "graph"
name = "library"
mix.types.navigate = 1
"""


def demo(run_dir: RunDir) -> None:
    run_dir.demo_config.write_text(CONFIG)
    prepared = prepare_start(run_dir, load_config(run_dir.demo_config), run_dir.path)
    Runner(run_dir, prepared, prelude=crawl_library).run()


async def crawl_library(run_dir: RunDir, feed: TaskFeed, progress: Progress) -> None:
    """Builds the demo's concept graph, unless it exists or the run is not the demo."""
    if run_dir.demo_config.exists() and not run_dir.demo_graph.exists():
        async with serve_site() as url:
            plan, scope = CrawlPlan(urls=(url,)), scope_of([url])
            with replacing(run_dir.demo_graph) as partial, write_graph(partial) as store:
                report = await feed.synthesizers.survey(store, plan, scope, progress)
        progress.say(f"crawled {report.crawl.pages:,} pages of {url} into a concept graph")
