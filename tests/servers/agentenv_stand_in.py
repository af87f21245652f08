"""A stand-in for AgentENV. No microVM runs: each of its sandboxes is an embedded one.

It serves only routes that AgentENV's spec has, and holds bodies to the types that the spec gives
them. With the spec's own file, it validates every request and every reply against that too.
"""

import base64
import json
import re
import shlex
import struct
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import count
from typing import Annotated
from urllib.parse import parse_qsl, unquote

import jsonschema
import msgspec
import yaml
from aiohttp import web

from rollouts.config.schema import SandboxConfig
from rollouts.sandbox.embedded import EmbeddedSandboxes

KEY = "e2b_0000"
Seconds = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
TIME = "2026-01-01T00:00:00Z"
SIZES = {"cpuCount": 1, "memoryMB": 512, "diskSizeMB": 512}


class Body(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    pass


class New(Body):
    template_id: str = msgspec.field(name="templateID")
    timeout: Seconds = 15
    auto_pause: bool = True
    auto_resume: dict = {}
    secure: bool = False
    internet: bool = msgspec.field(name="allow_internet_access", default=True)
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}


class Lifetime(Body):
    timeout: Seconds


class Fork(Body):
    timeout: Seconds = 15
    count: Annotated[int, msgspec.Meta(ge=1, le=100)] = 1


class Named(Body):
    name: str = ""


@dataclass
class Machine:
    id: str
    made: New
    box: object
    state: str = "running"

    def described(self):
        ids = {"templateID": self.made.template_id, "sandboxID": self.id, "clientID": "c"}
        return ids | {"envdVersion": "0.5.0"}


class StandIn:
    def __init__(self, spec):
        self.machines, self.snapshots, self.faults = {}, {}, []
        self.fails_forks = False
        self._spec = spec and yaml.safe_load(spec.read_text())
        self._boxes, self._numbers = EmbeddedSandboxes(SandboxConfig(output_bytes=10**7)), count()
        self.app = web.Application(middlewares=[self._checking], client_max_size=2**26)
        one = "/sandboxes/{sandboxID}"
        self.app.add_routes(
            [
                web.post("/sandboxes", self._create),
                web.get("/v2/sandboxes", self._list),
                web.delete(one, self._kill),
                web.post(f"{one}/pause", self._pause),
                web.post(f"{one}/connect", self._connect),
                web.post(f"{one}/timeout", self._timeout),
                web.post(f"{one}/fork", self._fork),
                web.post(f"{one}/snapshots", self._snapshot),
                web.get("/snapshots", self._list_snapshots),
                web.delete("/templates/{templateID}", self._delete_snapshot),
                web.post("/process.Process/Start", self._start),
                web.get("/files", self._read),
                web.post("/files", self._write),
            ]
        )

    @web.middleware
    async def _checking(self, request, handler):
        if request.path in ("/process.Process/Start", "/files"):  # the daemon within a sandbox
            return await handler(request)
        try:
            assert request.headers["X-API-Key"] == KEY
            assert not request.match_info.http_exception, "there is no such route"
            response = await handler(request)
            if self._spec:
                await self._validate(request, response)
            return response
        except KeyError:
            return web.json_response({"code": 404, "message": "not found"}, status=404)
        except (AssertionError, msgspec.DecodeError, jsonschema.ValidationError) as error:
            self.faults.append(f"{request.method} {request.path}: {error}")
            return web.json_response({"code": 400, "message": str(error)}, status=400)

    async def _validate(self, request, response):
        def resolved(node):
            return self._at(node["$ref"]) if "$ref" in node else node

        def check(node, data):
            if schema := resolved(node).get("content", {}).get("application/json"):
                whole = schema["schema"] | {"components": self._spec["components"]}
                jsonschema.Draft4Validator(whole).validate(json.loads(data))

        path = self._spec["paths"].get(request.match_info.route.resource.canonical, {})
        operation = path.get(request.method.lower())
        assert operation, "the spec has no such route"
        assert set(request.query) <= {resolved(e)["name"] for e in operation.get("parameters", ())}
        assert str(response.status) in operation["responses"]
        check(operation.get("requestBody", {}), await request.read())
        check(operation["responses"][str(response.status)], response.body)

    def _at(self, reference):
        node = self._spec
        for key in reference.split("/")[1:]:
            node = node[key]
        return node

    def _add(self, made, box):
        machine = Machine(f"s{next(self._numbers)}", made, box)
        self.machines[machine.id] = machine
        return machine.described()

    def _running(self, request):
        name = request.match_info.get("sandboxID") or request.headers["E2b-Sandbox-Id"]
        assert self.machines[name].state == "running", "it is paused"
        return self.machines[name]

    async def _create(self, request):
        made = msgspec.json.decode(await request.read(), type=New)
        is_snapshot = re.fullmatch(r"snap\d+", made.template_id)
        box = await (
            self.snapshots[made.template_id][1].fork() if is_snapshot else self._boxes.create("")
        )
        return web.json_response(self._add(made, box), status=201)

    async def _list(self, request):
        wanted = {unquote(k): unquote(v) for k, v in parse_qsl(request.query.get("metadata", ""))}
        times = {"startedAt": TIME, "endAt": TIME}
        return web.json_response(
            [
                each.described()
                | SIZES
                | times
                | {"state": each.state, "metadata": each.made.metadata}
                for each in self.machines.values()
                if wanted.items() <= each.made.metadata.items()
            ]
        )

    async def _kill(self, request):
        await self.machines.pop(request.match_info["sandboxID"]).box.destroy()
        return web.Response(status=204)

    async def _pause(self, request):
        self._running(request).state = "paused"
        return web.Response(status=204)

    async def _connect(self, request):
        msgspec.json.decode(await request.read(), type=Lifetime)
        machine = self.machines[request.match_info["sandboxID"]]
        status, machine.state = 200 if machine.state == "running" else 201, "running"
        return web.json_response(machine.described(), status=status)

    async def _timeout(self, request):
        msgspec.json.decode(await request.read(), type=Lifetime)
        self._running(request)
        return web.Response(status=204)

    async def _fork(self, request):
        msgspec.json.decode(await request.read(), type=Fork)
        if self.fails_forks:
            return web.json_response([{"error": {"code": 500, "message": "no room"}}], status=201)
        source = self._running(request)
        child = self._add(source.made, await source.box.fork())
        return web.json_response([{"sandbox": child}], status=201)

    async def _snapshot(self, request):
        msgspec.json.decode(await request.read(), type=Named)
        source, name = self._running(request), f"snap{next(self._numbers)}"
        self.snapshots[name] = source.id, await source.box.fork()
        return web.json_response(_described(name), status=201)

    async def _list_snapshots(self, request):
        source = request.query["sandboxID"]
        return web.json_response(
            [_described(k) for k, v in self.snapshots.items() if v[0] == source]
        )

    async def _delete_snapshot(self, request):
        await self.snapshots.pop(request.match_info["templateID"])[1].destroy()
        return web.Response(status=204)

    async def _start(self, request):
        script = json.loads((await request.read())[5:])["process"]["args"][-1]
        command = f"HOME=/workspace bash -c {shlex.quote(script)}"
        outcome = await self._running(request).box.run(command)
        events = [
            {"start": {"pid": 1}},
            {"data": {"stdout": base64.b64encode(outcome.output.encode()).decode()}},
            {"end": {"exitCode": outcome.exit_code, "exited": True}},
        ]
        frames = [*((0, json.dumps({"event": each}).encode()) for each in events), (2, b"{}")]
        body = b"".join(struct.pack(">BI", flags, len(data)) + data for flags, data in frames)
        return web.Response(body=body, content_type="application/connect+json")

    async def _read(self, request):
        return web.Response(body=await self._running(request).box.read(request.query["path"]))

    async def _write(self, request):
        files = {e.filename: bytes(await e.read()) async for e in await request.multipart()}
        await self._running(request).box.write(files)
        return web.json_response([{"name": e, "type": "file", "path": e} for e in files])


def _described(snapshot):
    return {"snapshotID": snapshot, "names": [], "createdAt": TIME, "updatedAt": TIME} | SIZES


@asynccontextmanager
async def serving(monkeypatch, spec=None):
    stand_in = StandIn(spec)
    runner = web.AppRunner(stand_in.app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{runner.addresses[0][1]}")
    monkeypatch.setenv("E2B_API_KEY", KEY)
    try:
        yield stand_in
    finally:
        await runner.cleanup()
        await stand_in._boxes.close()
    assert not stand_in.faults
