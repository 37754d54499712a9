import torch
from torch.distributions import Independent, Normal

import tracestore as ts


def test_a_trace_prints_as_a_table():
    variables = [
        ts.Variable("z", 0.123456, Normal(0.0, 1.0)),
        ts.Variable("w", torch.zeros(2), Independent(Normal(torch.zeros(2), 2.0), 1)),
        ts.Variable("image", torch.zeros(4, 5), kind="observed"),
        ts.Variable("a\x1b[2J", "two\nlines", kind="tag"),
    ]
    assert str(ts.Trace(variables, -1.5)).splitlines() == [
        "Trace: 4 variables, 2 controlled, log importance weight -1.5",
        "#  address   kind        value          distribution",
        "0  z         controlled  0.1235         Normal(loc=0, scale=1)",
        "1  w         controlled  [0, 0]         Independent(base=Nor...2, 2]), dimensions=1)",
        "2  image     observed    float32[4, 5]",
        "3  a\\x1b[2J  tag         'two\\nlines'",
    ]
    assert str(ts.Trace([])) == "Trace: 0 variables, 0 controlled"


def test_long_addresses_that_differ_only_in_the_middle_can_be_told_apart():
    stack = (
        "[main(int, char**)+0x{}; Event_Handler::Generate(eventtype::code)+0x{}; {}]__Uniform__1"
    )
    inner = "ATOOLS::Random::Get(bool, bool)+0x1d5; probprog_RNG::Get(bool, bool)+0xf9"
    variables = [ts.Variable(stack.format(a, b, inner), 0.5) for a in "12" for b in "34"]
    rows = [line[1:].strip() for line in str(ts.Trace(variables)).splitlines()[2:]]
    assert len(set(rows)) == 4 and rows[0].startswith("...+0x1; ...+0x3; ...__Uniform__1")


def test_long_addresses_and_long_traces_stay_readable(tmp_path, cli):
    stack = "[forward(xt::xarray_container<xt::uvector<double, std::allocator<double> > >)+0x5f; "
    variables = [
        ts.Variable(f"{stack}step(int)+0x{n % 3}a; sample()+0x4b]__Normal__{n}", 0.5, name="step")
        for n in range(3000)
    ]
    variables.insert(1500, ts.Variable(f"{stack}observe()+0x1]", 2.0, kind="observed", name="y"))
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(ts.Trace(variables))
    lines = str(ts.OfflineDataset(tmp_path)[0]).splitlines()
    assert len(lines) == 17 and max(map(len, lines)) < 90
    assert "step(int)+0x1a" in lines[3] and "__Normal__2999" in lines[-1]
    assert lines[10] == "... 1,492 more" and lines[11].split()[-3:] == ["y", "observed", "2"]

    assert cli("show", tmp_path, -1).out.splitlines() == lines
    full = cli("show", tmp_path, 0, "--full").out.splitlines()
    assert len(full) == 3003 and variables[-1].address in full[-1]
    missing = cli("show", tmp_path, 1)
    assert missing.status == 2 and "out of range for 1 traces" in missing.err
