//! How many of real programs' system calls ABOM makes direct, and what it costs where it cannot.

use runxc_tests::workloads::{Connection, GccBuild, SERVICES, Service};
use runxc_tests::{Container, Mode, Stats};

use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const CONNECTIONS: usize = 2;
const WARM_UP_EACH: u64 = 150;
const REQUESTS_EACH: u64 = 150;
const SHOW_STATS: &str = "cat /proc/xlibos/stats; echo\n";
const GCC: &str = "gcc build";

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut shares = Table::new("Under load, after warm-up");
    for service in SERVICES {
        if selection.wants(service.name) {
            let row = format!("{} ({})", service.name, service.system_interface);
            selection.attempt(&row, || add_share(&mut shares, &row, serve(service)));
        }
    }
    let mut costs = Table::new(format!("{}, in millions", meter::unit()));
    if selection.wants(GCC) {
        selection.attempt(GCC, || build(&mut shares, &mut costs));
    }
    vec![shares, costs]
}

fn add_share(table: &mut Table, row: &str, (during, at_end): (Stats, Stats)) {
    eprintln!("bench: {:.2}% of {during:?}", during.percent_direct());
    table.add(row, "% direct", during.percent_direct());
    table.add(row, "calls", during.calls() as f64);
    table.add(row, "trapped", during.calls_trapped as f64);
    table.add(row, "sites patched", at_end.sites_patched as f64);
}

/// Returns the counters of the measured load alone, and those at its end.
fn serve(service: &'static Service) -> (Stats, Stats) {
    let container = Container::system().memory_mib(1024).install("counters");
    let mut server = service.start(container);
    let mut exec = server.container.command(&["exec"]);
    let mut counters = Connection::through(exec.arg("counters")).unwrap();
    let mut clients = server.connect(CONNECTIONS);
    server.load(&mut clients, meter::scaled(WARM_UP_EACH));
    let before = read_stats(&mut counters, "\n");
    server.load(&mut clients, meter::scaled(REQUESTS_EACH));
    let after = read_stats(&mut counters, "\n");
    server.audit(&mut clients);
    (after - before, after)
}

fn build(shares: &mut Table, costs: &mut Table) {
    for (column, mode, row) in [
        ("ABOM on", Mode::Ring0, Some("gcc build (glibc)")),
        ("ABOM off", Mode::NoAbom, None),
        ("ABOM eager", Mode::Eager, Some("The same, patched eagerly")),
    ] {
        let build = GccBuild::new(Container::system().mode(mode).args(&["sh"]));
        let mut shell = Connection::through(&mut build.0.command(&["run"])).unwrap();
        // This reads the compiler from the host.
        execute(&mut shell, &format!("{} fixdep", GccBuild::COMMAND));
        let before = read_stats(&mut shell, SHOW_STATS);
        for _ in 0..meter::rounds_of_long_work() {
            let ((), cost) = meter::measure(|| execute(&mut shell, GccBuild::COMMAND));
            costs.add(GCC, column, cost.amount / 1e6);
        }
        let after = read_stats(&mut shell, SHOW_STATS);
        build.check();
        if let Some(row) = row {
            add_share(shares, row, (after - before, after));
        }
    }
    let ratio = costs.median(0, 0).unwrap() / costs.median(0, 1).unwrap();
    costs.add(GCC, "% extra", 100.0 * (ratio - 1.0));
}

fn execute(shell: &mut Connection, command: &str) {
    shell.ask(&format!("{command}; echo $?\n"), &["0"]).unwrap();
}

/// Asks a program in the container for the counters, which an empty line ends.
fn read_stats(program: &mut Connection, request: &str) -> Stats {
    program.send(request).unwrap();
    let lines = std::iter::repeat_with(|| program.line().unwrap());
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    Stats::parse(&lines.join("\n"))
}
