//! Results: named rows and columns, with the samples of each cell.

use std::fmt;

use runxc_tests::{Value, json};

pub struct Table {
    pub title: String,
    pub rows: Vec<String>,
    pub columns: Vec<String>,
    samples: Vec<(usize, usize, f64)>,
}

impl Table {
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            rows: Vec::new(),
            columns: Vec::new(),
            samples: Vec::new(),
        }
    }

    pub fn add(&mut self, row: &str, column: &str, sample: f64) {
        let place = |names: &mut Vec<String>, name: &str| {
            names.iter().position(|n| n == name).unwrap_or_else(|| {
                names.push(name.to_owned());
                names.len() - 1
            })
        };
        let cell = (place(&mut self.rows, row), place(&mut self.columns, column));
        self.samples.push((cell.0, cell.1, sample));
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    fn sorted_samples(&self, row: usize, column: usize) -> Vec<f64> {
        let of_cell = self.samples.iter().filter(|s| (s.0, s.1) == (row, column));
        let mut samples: Vec<_> = of_cell.map(|sample| sample.2).collect();
        samples.sort_by(f64::total_cmp);
        samples
    }

    pub fn median(&self, row: usize, column: usize) -> Option<f64> {
        let samples = self.sorted_samples(row, column);
        let upper = samples.get(samples.len() / 2)?;
        Some((upper + samples[(samples.len() - 1) / 2]) / 2.0)
    }

    /// The median, with half the range if that is 1% of it or more.
    fn cell(&self, row: usize, column: usize) -> String {
        let Some(median) = self.median(row, column) else {
            return "-".to_owned();
        };
        let samples = self.sorted_samples(row, column);
        let spread = 50.0 * (samples[samples.len() - 1] - samples[0]) / median;
        match spread >= 1.0 && median >= 0.1 {
            true => format!("{} ±{spread:.0}%", figure(median)),
            false => figure(median),
        }
    }

    pub fn json(&self) -> Value {
        let mut rows = json!({});
        for (row, row_name) in self.rows.iter().enumerate() {
            for (column, name) in self.columns.iter().enumerate() {
                if let Some(median) = self.median(row, column) {
                    let samples = self.sorted_samples(row, column);
                    rows[row_name][name] = json!({"median": median, "samples": samples});
                }
            }
        }
        json!({"title": self.title, "rows": rows})
    }
}

/// A number for people: decimals only for fractions under 100, and commas in large ones.
pub fn figure(value: f64) -> String {
    if value.abs() < 100.0 && value.fract() != 0.0 {
        return format!("{value:.2}");
    }
    let mut digits = format!("{:.0}", value.abs());
    for place in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(place, ',');
    }
    if value < 0.0 {
        format!("-{digits}")
    } else {
        digits
    }
}

/// As Markdown, with the columns lined up.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut lines = vec![[std::slice::from_ref(&self.title), &self.columns].concat()];
        for (row, name) in self.rows.iter().enumerate() {
            let cells = (0..self.columns.len()).map(|column| self.cell(row, column));
            lines.push([name.clone()].into_iter().chain(cells).collect());
        }
        let width = |place: usize| lines.iter().map(|line| line[place].chars().count()).max();
        let widths: Vec<_> = (0..=self.columns.len()).filter_map(width).collect();
        let mut rule: Vec<_> = widths.iter().map(|w| "-".repeat(w - 1) + ":").collect();
        rule[0] = "-".repeat(widths[0]);
        lines.insert(1, rule);
        for line in lines {
            write!(f, "| {:1$} |", line[0], widths[0])?;
            for (cell, width) in line.iter().zip(&widths).skip(1) {
                write!(f, " {cell:>width$} |")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_shows_its_median_and_spread_and_a_gap_stays_empty() {
        let mut table = Table::new("Cost");
        for sample in [1100.0, 900.0, 1000.0] {
            table.add("a", "x", sample);
        }
        table.add("b", "y", 0.5);
        assert_eq!(
            table.to_string(),
            "| Cost |          x |    y |\n| ---- | ---------: | ---: |\n\
             | a    | 1,000 ±10% |    - |\n| b    |          - | 0.50 |\n"
        );
        assert_eq!(table.json()["rows"]["a"]["x"]["median"], 1000.0);
    }

    #[test]
    fn figures_are_grouped_by_thousands() {
        let figures = [7.0, 999.6, 123456.0, -1234567.0].map(figure);
        assert_eq!(figures, ["7", "1,000", "123,456", "-1,234,567"]);
    }
}
