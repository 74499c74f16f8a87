//! What the user asked to have measured, and what of it failed.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result};

use crate::contender::Contender;

pub struct Selection {
    rows: String,
    pub contenders: Vec<Contender>,
    failures: Cell<usize>,
}

impl Selection {
    /// An empty text selects everything.
    pub fn new(rows: &str, contenders: &str) -> Result<Self> {
        let names = Contender::ALL.map(Contender::name).join(", ");
        let find = |name: &str| {
            let found = Contender::ALL.into_iter().find(|c| c.name() == name);
            found.with_context(|| format!("{name:?} is not one of {names}"))
        };
        let contenders = match contenders {
            "" => Contender::ALL.to_vec(),
            list => list.split(',').map(find).collect::<Result<_>>()?,
        };
        Ok(Self {
            rows: rows.to_lowercase(),
            contenders,
            failures: Cell::new(0),
        })
    }

    pub fn wants(&self, row: &str) -> bool {
        row.to_lowercase().contains(&self.rows)
    }

    /// The harness panics when something goes wrong. That loses one measurement, not the run.
    pub fn attempt(&self, what: &str, measure: impl FnOnce()) {
        eprintln!("bench: {what}");
        if catch_unwind(AssertUnwindSafe(measure)).is_err() {
            self.failures.set(self.failures.get() + 1);
        }
    }

    pub fn failures(&self) -> usize {
        self.failures.get()
    }
}
