import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amp_nb.spec.errors import AmpError
from amp_nb.spec.options import OPTIONS_HELP, parse, parse_words, takes_a_value
from amp_nb.spec.request import CHECKS, PRECISIONS, SPELLINGS, SWITCHES, Request, flag_for

text = st.text(st.characters(codec="ascii", categories=["L", "N", "P", "Zs"]), min_size=1, max_size=12)
requests = st.fixed_dictionaries(
    {"precision": st.sampled_from(list(SPELLINGS))},
    optional={
        "device": st.sampled_from(["cpu", "cuda", "cuda:1", "xla"]),
        "scope": st.sampled_from(["auto", "cell", "model"]),
        "outputs": st.sampled_from(["fp32", "raw"]),
        "loss_scale": st.sampled_from(["dynamic", "off"]) | st.integers(-14, 32).map(lambda n: 2.0**n),
        "keep_fp32": st.lists(text.filter(lambda word: not word.startswith(("--", "="))), max_size=3),
        "fp32_ops": st.lists(text.filter(lambda word: not word.startswith(("--", "="))), max_size=3),
        "workers": st.integers(0, 16) | st.none(),
        "env": st.dictionaries(
            st.sampled_from(["XLA_FLAGS", "TORCH_LOGS"]), text.filter("***".__ne__), max_size=2
        ),
        "nproc": st.integers(1, 8),
        **dict.fromkeys(SWITCHES, st.booleans()),
    },
).map(lambda options: Request().updated(**options))


@given(requests)
def test_a_request_survives_being_written_and_read(request):
    assert parse(request.arguments()).request(Request()) == request


@given(
    st.sampled_from(sorted(PRECISIONS)),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(
        ["{}", "--precision={}", "--precision {}", "precision={}", "precision = {}", "'{}'", '"{}"']
    ),
    st.sampled_from(["", "   ", "  # try {this} --later"]),
)
def test_every_way_to_write_a_precision_means_the_same(spelling, case, form, tail):
    assert parse(f"  {form.format(case(spelling))}{tail}").precisions == (PRECISIONS[spelling],)


@given(
    st.lists(
        text | st.sampled_from([*map(flag_for, CHECKS), "--memory", "tune", "on", "off", "-o", "=", "'"]),
        max_size=5,
    ),
    st.booleans(),
)
def test_any_line_parses_or_gets_a_usage_error(words, cell):
    try:
        command = parse(" ".join(words), cell=cell)
    except AmpError as error:
        assert len(str(error)) < 300
    else:
        assert command.request(Request()).precision in SPELLINGS


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("bf61", "Did you mean bf16?"),
        ("tf32", "Did you mean --tf32?"),
        ("--bf16", "Did you mean bf16, with no dashes?"),
        ("cuda", "Did you mean --device cuda?"),
        ("comapre", "Did you mean compare?"),
        ("--loss-scal 8", "Did you mean --loss-scale?"),
        ("--loss-scale 1000", "Did you mean 1024?"),
        ("--loss-scale nan", "Use dynamic, off or a power of two"),
        ("--device cdua", "Did you mean cuda?"),
        ("--scope", "--scope needs a value"),
        ("--env FLAG", "NAME=VALUE"),
        ("--steps 5", "belongs to %%amp compare and tune"),
        ("compare --budget soon", "like 30s"),
        ("bf16 fp16", "%%amp compare bf16 fp16"),
        ("dtypes", "Write %amp dtypes"),
        ("--keep-fp32 'head", "not closed"),
        ("--workers many", "is not a count"),
        ("--memory 12GB", "belongs to %%amp tune"),
        ("tune --memory lots", "like 12GB"),
        ("--no-hael", "Did you mean --no-heal?"),
        ("on", "Write %amp on"),
        ("bf16 on", "%amp on bf16"),
        ("{missing}", "names no variable"),
    ],
)
def test_bad_input_names_the_cure(line, advice):
    with pytest.raises(AmpError, match=re.escape(advice)):
        parse(line)


def test_a_cell_overlays_only_what_it_says():
    default = Request().updated(precision="fp16", fused=True, scope="model")
    assert parse("bf16 --no-fused").request(default).arguments() == "bf16 --scope model"
    assert parse("").request(default) == default


def test_verb_options():
    command = parse(f"compare fp32,torch.bfloat16 --steps 7 --budget 2m --metric {shlex.quote('f(x) # 1')}")
    assert (command.precisions, command.steps, command.budget) == (("fp32", "bf16"), 7, 120)
    assert command.metric == "f(x) # 1"


@given(requests)
def test_on_takes_whatever_a_default_takes(request):
    command = parse(f"on {request.arguments()}", cell=False)
    assert (command.every_cell, command.request(Request())) == (True, request)


@given(requests)
def test_a_command_line_means_what_the_magic_does(request):
    words = shlex.split(request.arguments())
    assert parse_words(words).request(Request()) == request
    values = [index + 1 for index, word in enumerate(words) if word.startswith("--") and takes_a_value(word)]
    assert values == [index for index, word in enumerate(words) if index and not word.startswith("--")]


@given(st.integers(1, 4096), st.sampled_from(["MB", "mb", "MiB", "M"]), st.sampled_from(["=", " "]))
def test_memory_is_read_in_bytes(amount, unit, gap):
    assert parse(f"tune --memory{gap}{amount}{unit}").memory == amount * 2**20


@given(
    st.sampled_from(sorted(CHECKS)),
    st.recursive(st.none() | st.booleans() | st.floats() | st.binary() | text, st.lists, max_leaves=3),
)
def test_any_python_value_is_accepted_or_gets_a_usage_error(option, value):
    try:
        request = Request().updated(**{option: value})
    except AmpError as error:
        assert option.replace("_", "-") in str(error)
    else:
        assert request.updated(**{option: getattr(request, option)}) == request


def test_off_ends_every_cell_only_on_the_line_magic():
    assert (parse("off", cell=False).every_cell, parse("off", cell=False).precisions) == (False, ("fp32",))
    assert parse("off").every_cell is parse("fp32", cell=False).every_cell is None


def test_none_means_no_flags_and_no_patterns():
    assert Request().updated(env=None, keep_fp32=None, fp32_ops=None) == Request()


def test_the_help_lists_every_option_and_precision():
    listed = set(re.findall(r"[\w-]+", OPTIONS_HELP.replace("--no-", "--")))
    assert {*map(flag_for, CHECKS), *SPELLINGS} - listed == {"--precision", "--nproc", "--strategy"}
