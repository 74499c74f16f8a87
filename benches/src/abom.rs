//! How many of real programs' system calls ABOM makes direct, and what it costs where it cannot.

use runxc_tests::workloads::{Connection, GccBuild, SERVICES, Service};
use runxc_tests::{Container, Mode, Stats};

use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const CONNECTIONS: usize = 4;
const WARM_UP_EACH: u64 = 200;
const REQUESTS_EACH: u64 = 400;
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
    let mut server = service.start(Container::system().memory_mib(1024));
    let mut shell = Shell::new(&mut server.container.command(&["exec"]), &["sh"]);
    let mut clients = server.connect(CONNECTIONS);
    server.load(&mut clients, WARM_UP_EACH);
    let before = shell.stats();
    server.load(&mut clients, meter::scaled(REQUESTS_EACH));
    let after = shell.stats();
    server.audit(&mut clients);
    (after - before, after)
}

fn build(shares: &mut Table, costs: &mut Table) {
    for (column, mode) in [("ABOM on", Mode::Ring0), ("ABOM off", Mode::NoAbom)] {
        let build = GccBuild::new(Container::system().mode(mode).args(&["sh"]));
        let mut shell = Shell::new(&mut build.0.command(&["run"]), &[]);
        // This reads the compiler from the host.
        shell.run(&format!("{} fixdep", GccBuild::COMMAND));
        let before = shell.stats();
        for _ in 0..meter::rounds_of_long_work() {
            let ((), cost) = meter::measure(|| shell.run(GccBuild::COMMAND));
            costs.add(GCC, column, cost.amount / 1e6);
        }
        let after = shell.stats();
        build.check();
        if mode == Mode::Ring0 {
            add_share(shares, "gcc build (glibc)", (after - before, after));
        }
    }
    let ratio = costs.median(0, 0).unwrap() / costs.median(0, 1).unwrap();
    costs.add(GCC, "% extra", 100.0 * (ratio - 1.0));
}

/// A shell that stays in the container, so that reading the counters adds few calls to them.
struct Shell(Connection);

impl Shell {
    fn new(runtime: &mut std::process::Command, args: &[&str]) -> Self {
        Self(Connection::through(runtime.args(args)).unwrap())
    }

    fn run(&mut self, command: &str) {
        self.0
            .ask(&format!("{command}; echo $?\n"), &["0"])
            .unwrap();
    }

    fn stats(&mut self) -> Stats {
        self.0.send("cat /proc/xlibos/stats; echo\n").unwrap();
        let lines = std::iter::repeat_with(|| self.0.line().unwrap());
        let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        Stats::parse(&lines.join("\n"))
    }
}
