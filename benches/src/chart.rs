//! A table as an SVG bar chart. Each row has its own scale.

use crate::table::{Table, figure};

const LINE: usize = 18;
const LABEL_WIDTH: f64 = 130.0;
const BAR_WIDTH: f64 = 480.0;
/// A bar this many times the row's median is cut off, so that the others stay readable.
const LONGEST: f64 = 3.0;

pub fn svg(table: &Table) -> String {
    let mut y = LINE + 4;
    let mut body = text(8.0, y, "bold", &table.title);
    for (row, name) in table.rows.iter().enumerate() {
        y += LINE * 3 / 2;
        body += &text(8.0, y, "bold", name);
        let cell = |(column, name)| Some((name, table.median(row, column)?));
        let cells: Vec<(&String, _)> = table.columns.iter().enumerate().filter_map(cell).collect();
        let mut values: Vec<_> = cells.iter().map(|cell| cell.1).collect();
        values.sort_by(f64::total_cmp);
        let full = values[values.len() - 1].min(LONGEST * values[values.len() / 2]);
        for (place, (name, value)) in cells.into_iter().enumerate() {
            y += LINE;
            let width = BAR_WIDTH * (value / full.max(f64::MIN_POSITIVE)).clamp(0.0, 1.0);
            let colour = if place == 0 { "#1f6feb" } else { "#9aa4af" };
            let cut = if value > full { " (cut off)" } else { "" };
            body += &text(20.0, y, "normal", name);
            body += &format!(
                "<rect x='{LABEL_WIDTH}' y='{}' width='{width:.0}' height='13' fill='{colour}'/>\n",
                y - 11
            );
            body += &text(
                LABEL_WIDTH + width + 6.0,
                y,
                "normal",
                &(figure(value) + cut),
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='780' height='{}' \
         font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        y + LINE
    )
}

fn text(x: f64, y: usize, weight: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.0}' y='{y}' font-weight='{weight}'>{content}</text>\n")
}
