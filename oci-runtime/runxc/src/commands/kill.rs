use anyhow::{Context, Result};
use clap::Args;
use runxc_lifecycle::Runtime;

/// In the order of their numbers, from 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                     CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
const REAL_TIME: std::ops::RangeInclusive<i32> = 34..=64;

#[derive(Args)]
pub struct Kill {
    /// Signal all of the container's processes
    #[arg(short, long)]
    all: bool,
    id: String,
    /// A name or a number
    #[arg(default_value = "TERM")]
    signal: String,
}

impl Kill {
    pub fn run(self, runtime: &Runtime) -> Result<()> {
        let signal =
            number(&self.signal).with_context(|| format!("unknown signal {:?}", self.signal))?;
        Ok(runtime.open(&self.id)?.kill(signal, self.all)?)
    }
}

fn number(text: &str) -> Option<i32> {
    let upper = text.to_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    for (prefix, base) in [("RTMIN", REAL_TIME.start()), ("RTMAX", REAL_TIME.end())] {
        if let Some(offset) = name.strip_prefix(prefix) {
            let offset = if offset.is_empty() {
                0
            } else {
                offset.parse().ok()?
            };
            return base
                .checked_add(offset)
                .filter(|number| REAL_TIME.contains(number));
        }
    }
    let named = (1..)
        .zip(NAMES.split(' '))
        .find(|(_, known)| *known == name);
    named.map(|(number, _)| number).or(text.parse().ok())
}

#[test]
fn signals_by_name_and_number() {
    let known = [
        ("9", 9),
        ("kill", 9),
        ("SIGCHLD", 17),
        ("SYS", 31),
        ("SIGRTMIN+3", 37),
        ("RTMAX", 64),
    ];
    for (text, expected) in known {
        assert_eq!(number(text), Some(expected), "{text}");
    }
    for text in ["", "SIG", "SIG9", "RTMAX+1", "DIE"] {
        assert_eq!(number(text), None, "{text}");
    }
}
