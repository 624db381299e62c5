"""The manual's commands work as written. Those that need a cluster run in e2e/pods."""

import re
import shlex
import subprocess
from itertools import takewhile

import click
import msgspec
import pytest
import yaml

from kvroute.main import COMMANDS, load_command
from kvroute_operator.endpoint_spec import EndpointSpec
from support.manual import PAGES, ROOT, Block, blocks, follow, is_shown, resources
from support.processes import cannot_run, find_program
from support.routed_models import manifests, model

# Flags whose values may name a file that only the reader has.
FILE_FLAGS = ("--profile",)


@pytest.fixture
def own_network():
    """The pages name their ports, which something else on this machine may have taken."""
    ip = find_program("ip", "sudo apt-get install iproute2")
    for program in ("curl", "jq", "nats-server"):
        find_program(program, f"sudo apt-get install {program}")
    unshare = [find_program("unshare", "sudo apt-get install util-linux"), "--net", "-r"]
    prefix = [*unshare, "sh", "-c", f'{ip} link set lo up && PATH=$PATH:/usr/sbin exec "$@"', "sh"]
    if subprocess.run([*prefix, "true"]).returncode:
        cannot_run("this user may not make a network namespace")
    return prefix


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "page",
    [
        "start/standalone.md",
        pytest.param("start/try-it.md", marks=pytest.mark.soak),
        pytest.param("guides/size-a-pool.md", marks=pytest.mark.soak),
    ],
)
def test_a_page_can_be_followed(page, tmp_path, own_network):
    follow(ROOT / "docs" / page, tmp_path, own_network)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("```sh\nfalse\necho on\n```", "page.md:1 failed"),
        ("```sh\nx=1\n```\n```sh\necho $x\n```\n\n```text\n2\n```", "page.md:4 did not print"),
    ],
)
def test_a_page_that_is_wrong_fails(source, complaint, tmp_path):
    (tmp_path / "page.md").write_text(source)
    with pytest.raises(AssertionError, match=complaint):
        follow(tmp_path / "page.md", tmp_path)


@pytest.mark.parametrize(
    ("mark", "shown", "matches"),
    [
        ("", "a   1\nc-... 3", True),
        ("", "c-x 3\na 1", False),
        ("", "a 7", False),
        ("varies", "a 1,024.5", True),
        ("varies", "d 1", False),
    ],
)
def test_what_counts_as_the_output_shown(mark, shown, matches):
    assert is_shown(Block("", "text", mark, shown, None), "a 1\nb 2\nc-x 3\n") == matches


def command_lines():
    """The words after each `kvroute`, as far as the shell would pass them on."""
    for block in (each for page in PAGES for each in blocks(page)):
        if block.language in ("sh", "console"):
            pattern = r"^ *(?:\$ )?(?:\w+=\S+ )*(?:\S*/)?kvroute +((?:[^'\n]|'[^']*')+)"
            for line in re.findall(pattern, block.text.replace("\\\n", " "), re.MULTILINE):
                words = shlex.shlex(line, posix=True, punctuation_chars=True)
                words.whitespace_split = True
                yield block.where, list(takewhile(lambda word: word.strip("&|;<>"), words))


def parse(name, *arguments):
    assert name in COMMANDS
    command = load_command(name)
    context = click.Context(command)
    values, extra, _ = command.make_parser(context).parse_args(list(arguments))
    assert not extra
    for each in command.params:
        is_file = isinstance(each.type, click.Path) or each.opts[0] in FILE_FLAGS
        if each.name in values and not is_file:
            each.type_cast_value(context, values[each.name])
        assert each.name in values or "help" in values or not each.required, each.opts


def test_every_command_line_parses():
    lines = list(command_lines())
    assert len(lines) > 20
    for where, words in lines:
        print(where, words)
        parse(*words)


def unknown_fields(value, schema, path=""):
    """The operator ignores these, and the API server refuses them."""
    if isinstance(value, list):
        for item in value:
            yield from unknown_fields(item, schema.get("items", {}), path)
    elif isinstance(value, dict) and "properties" in schema:
        for name, item in value.items():
            if name in schema["properties"]:
                yield from unknown_fields(item, schema["properties"][name], f"{path}.{name}")
            else:
                yield f"{path}.{name}"


def test_every_resource_is_valid():
    crds = [yaml.safe_load(path.read_text())["spec"] for path in (ROOT / "crds").glob("*.yaml")]
    schemas = {crd["names"]["kind"]: crd["versions"][0]["schema"] for crd in crds}
    found = list(resources())
    assert len(found) > 5
    for where, resource in found:
        print(where)
        schema = schemas[resource["kind"]]["openAPIV3Schema"]["properties"]["spec"]
        assert list(unknown_fields(resource["spec"], schema)) == []
        if resource["kind"] == "RoutedModel":
            manifests(model(**resource["spec"]))
        else:
            msgspec.convert(resource["spec"], EndpointSpec)
