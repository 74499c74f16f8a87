//! Checks that the code has the layers that docs/architecture.md draws.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use proc_macro2::{Delimiter, TokenStream, TokenTree};
use serde_json::Value;

use crate::command::{Run, cargo};
use crate::{files, paths};

/// What each node uses.
type Graph = BTreeMap<String, BTreeSet<String>>;

/// The directories of crates that the diagram leaves out.
const TOOLS: [&str; 4] = ["benches", "fuzz", "tests", "xtask"];

pub fn check() -> Result<()> {
    let metadata = cargo()
        .args(["metadata", "--no-deps", "--format-version=1"])
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut crates = Graph::new();
    for package in items(&metadata["packages"]) {
        for target in items(&package["targets"]) {
            if target["kind"][0] == "lib" || target["kind"][0] == "bin" {
                let root = path_in(&target["src_path"]);
                let cycle = in_cycles(top_modules(root)?);
                ensure!(cycle.is_empty(), "in {root:?}, {cycle:?} import each other");
            }
        }
        let dir = files::name(&path_in(&package["manifest_path"]).with_file_name(""));
        let used = items(&package["dependencies"])
            .filter(|used| used["kind"].is_null() && used["path"].is_string());
        if !TOOLS.contains(&dir.as_str()) {
            crates.insert(
                dir,
                used.map(|used| files::name(path_in(&used["path"])))
                    .collect(),
            );
        }
    }
    let manual = files::read_text(&paths::checkout().join("docs/architecture.md"))?;
    let diagram = manual
        .split("flowchart TD\n")
        .nth(1)
        .and_then(|rest| rest.split("```").next());
    let drawn: BTreeSet<_> = diagram
        .context("no diagram")?
        .lines()
        .map(|line| line.trim().to_owned())
        .collect();
    let due = draw(&crates);
    let (lacks, extra): (Vec<_>, Vec<_>) = (
        due.difference(&drawn).collect(),
        drawn.difference(&due).collect(),
    );
    ensure!(
        drawn == due,
        "the diagram in docs/architecture.md lacks {lacks:?}, and should not have {extra:?}"
    );
    Ok(())
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn path_in(text: &Value) -> &Path {
    Path::new(text.as_str().unwrap_or_default())
}

/// Mermaid's line for each crate that has a dependency or no user. An arrow that others imply is left out.
fn draw(crates: &Graph) -> BTreeSet<String> {
    fn reaches(crates: &Graph, from: &str, to: &str) -> bool {
        (crates.get(from).into_iter().flatten()).any(|next| next == to || reaches(crates, next, to))
    }
    let line = |(name, used): (&String, &BTreeSet<String>)| {
        let direct = used
            .iter()
            .filter(|to| !used.iter().any(|via| reaches(crates, via, to)));
        let direct: Vec<_> = direct.map(String::as_str).collect();
        match direct.is_empty() {
            false => Some(format!("{name} --> {}", direct.join(" & "))),
            true => crates
                .values()
                .all(|used| !used.contains(name))
                .then(|| name.clone()),
        }
    };
    crates.iter().filter_map(line).collect()
}

/// The nodes that are on a cycle, or between two.
fn in_cycles(mut graph: Graph) -> Vec<String> {
    loop {
        let before = graph.clone();
        graph.retain(|name, used| {
            used.iter().any(|other| before.contains_key(other))
                && before.values().any(|used| used.contains(name))
        });
        if graph.len() == before.len() {
            return graph.into_keys().collect();
        }
    }
}

/// The imports among the modules that a crate's root declares. Tests do not count.
fn top_modules(root: &Path) -> Result<Graph> {
    let (dir, tokens) = (root.with_file_name(""), without_tests(read(root)?));
    let (mut graph, mut homes) = (Graph::new(), BTreeMap::new());
    for (at, token) in tokens.iter().enumerate() {
        let rest = &tokens[at + 1..];
        if let Some((name, body)) = module(token, rest, &dir)? {
            scan(body, &dir.join(&name), 1, graph.entry(name).or_default())?;
        } else if is(token, "use") {
            // `crate::Item` may be a module's, exported again.
            let path = rest
                .iter()
                .take_while(|token| !is(token, ";"))
                .cloned()
                .collect();
            let mut names = identifiers(path)
                .into_iter()
                .skip_while(|name| name == "crate" || name == "self");
            let home = names.next().unwrap_or_default();
            homes.extend(names.map(|item| (item, home.clone())));
        }
    }
    homes.retain(|item, _| !graph.contains_key(item));
    for (name, used) in &mut graph {
        let modules = used.iter().map(|item| homes.get(item).unwrap_or(item));
        *used = modules.filter(|other| *other != name).cloned().collect();
    }
    Ok(graph)
}

/// Adds the names in the crate's root that are used by a module which is `depth` below it.
fn scan(code: TokenStream, dir: &Path, depth: usize, used: &mut BTreeSet<String>) -> Result<()> {
    let tokens = without_tests(code);
    let mut rest = &tokens[..];
    while let [token, after @ ..] = rest {
        let supers = rest
            .chunks(3)
            .take_while(|step| is(&step[0], "super"))
            .count();
        if let Some((name, body)) = module(token, after, dir)? {
            scan(body, &dir.join(name), depth + 1, used)?;
            rest = &rest[2..];
        } else if is(token, "crate") || supers == depth {
            match rest.get(3 * supers.max(1)) {
                Some(TokenTree::Group(list)) => {
                    let list: Vec<_> = list.stream().into_iter().collect();
                    let paths = list.split(|token| is(token, ","));
                    used.extend(paths.filter_map(<[_]>::first).map(ToString::to_string));
                }
                name => used.extend(name.map(ToString::to_string)),
            }
        } else if let TokenTree::Group(group) = token {
            scan(group.stream(), dir, depth, used)?;
        }
        rest = &rest[1..];
    }
    Ok(())
}

/// The name and code of the module whose declaration starts at `token`.
fn module(
    token: &TokenTree,
    rest: &[TokenTree],
    dir: &Path,
) -> Result<Option<(String, TokenStream)>> {
    let (true, [TokenTree::Ident(name), end, ..]) = (is(token, "mod"), rest) else {
        return Ok(None);
    };
    let file = dir.join(format!("{name}.rs"));
    let body = match end {
        TokenTree::Group(body) => body.stream(),
        _ if file.exists() => read(&file)?,
        _ => read(&file.with_extension("").join("mod.rs"))?,
    };
    Ok(Some((name.to_string(), body)))
}

fn without_tests(code: TokenStream) -> Vec<TokenTree> {
    let (mut kept, mut is_test) = (Vec::new(), false);
    for token in code {
        let delimiter = match &token {
            TokenTree::Group(group) => group.delimiter(),
            _ => Delimiter::None,
        };
        if is_test {
            is_test = delimiter != Delimiter::Brace && !is(&token, ";");
        } else if delimiter == Delimiter::Bracket
            && identifiers(token.clone().into()) == ["cfg", "test"]
        {
            is_test = true;
        } else {
            kept.push(token);
        }
    }
    kept
}

fn identifiers(code: TokenStream) -> Vec<String> {
    let of = |token| match token {
        TokenTree::Ident(name) => vec![name.to_string()],
        TokenTree::Group(group) => identifiers(group.stream()),
        _ => Vec::new(),
    };
    code.into_iter().flat_map(of).collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(name) => name == text,
        TokenTree::Punct(mark) => text.chars().eq([mark.as_char()]),
        _ => false,
    }
}

fn read(file: &Path) -> Result<TokenStream> {
    (files::read_text(file)?.parse()).map_err(|error| anyhow!("{}: {error}", file.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cycle_is_found_however_its_imports_are_written() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name, code: &str| {
            files::write(&dir.path().join(name), code.as_bytes(), 0o644).unwrap()
        };
        write("lib.rs", "mod a; mod b; mod c; pub use a::{Item};");
        write("a.rs", "use crate::b::Other;");
        write("b/mod.rs", "mod inner; use super::c;");
        write("c.rs", "");
        for (code, is_cycle) in [
            ("use crate::a::Item;", true),
            ("use crate::{c, Item};", true),
            ("fn f() { super::super::a::g() }", true),
            ("use super::a; // crate::a", false),
            ("#[cfg(test)] mod tests { use crate::a; }", false),
        ] {
            write("b/inner.rs", code);
            let cycle = in_cycles(top_modules(&dir.path().join("lib.rs")).unwrap());
            assert_eq!(cycle.join(" "), if is_cycle { "a b" } else { "" }, "{code}");
        }
    }
}
