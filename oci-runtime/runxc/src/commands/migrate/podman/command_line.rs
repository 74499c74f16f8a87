//! Turns the command that made a container or a pod into one for another host.

use std::net::IpAddr;

use anyhow::{Context, Result};

/// Each has a value, which the destination replaces or must not have. Podman would answer for a
/// fixed address before the VM has it, and reset its connections.
const LEFT_OUT: [&str; 9] = [
    "--cidfile",
    "--conmon-pidfile",
    "--infra-conmon-pidfile",
    "--ip",
    "--ip6",
    "--mac-address",
    "--name",
    "--pod",
    "--pod-id-file",
];
const NETWORK: [&str; 2] = ["--network", "--net"];

/// What follows `run` or `create`.
pub fn after_verb(command: &[String]) -> Result<&[String]> {
    let verb = command
        .iter()
        .position(|word| word == "run" || word == "create");
    Ok(&command[verb.context("it was not made by podman's `run` or `create`")? + 1..])
}

/// Splits off the image and the command. `program` is what the container runs, which the image may have given.
pub fn split<'a>(
    words: &'a [String],
    program: &[String],
    is_image: impl Fn(&str) -> bool,
) -> Result<(&'a [String], &'a [String])> {
    let given = words.strip_suffix(program).map(<[String]>::len);
    let mut ends = given
        .into_iter()
        .chain([words.len()])
        .filter_map(|end| end.checked_sub(1));
    let image = ends.find(|&place| is_image(&words[place]));
    Ok(words.split_at(image.context("the name of its image no longer leads to that image")?))
}

/// Also returns the fixed addresses that it has taken out.
pub fn portable(options: &[String]) -> (Vec<String>, Vec<IpAddr>) {
    let (mut kept, mut addresses, mut words) = (Vec::new(), Vec::new(), options.iter());
    while let Some(word) = words.next() {
        let (name, value) = word
            .split_once('=')
            .map_or((&**word, None), |(name, value)| (name, Some(value)));
        if !LEFT_OUT.contains(&name) && !NETWORK.contains(&name) {
            kept.extend((name != "--replace").then(|| word.clone()));
            continue;
        }
        let value = value
            .or_else(|| words.next().map(String::as_str))
            .unwrap_or_default();
        if NETWORK.contains(&name) {
            let (network, settings) = value.split_once(':').unwrap_or((value, ""));
            let is_fixed = |setting: &&str| {
                ["ip=", "ip6=", "mac="]
                    .iter()
                    .any(|start| setting.starts_with(start))
            };
            let (fixed, others): (Vec<_>, Vec<_>) = settings.split(',').partition(is_fixed);
            addresses.extend(
                fixed
                    .iter()
                    .filter_map(|it| it.split_once('=')?.1.parse::<IpAddr>().ok()),
            );
            kept.push(
                format!("--network={network}:{}", others.join(","))
                    .trim_end_matches(':')
                    .into(),
            );
        } else if name.starts_with("--ip") {
            addresses.extend(value.parse::<IpAddr>());
        }
    }
    (kept, addresses)
}

#[test]
fn a_command_keeps_all_but_its_names_and_addresses() {
    let words = |text: &str| Vec::from_iter(text.split(' ').map(String::from));
    let convert = |command: &str, program: &str| {
        let command = words(command);
        let (options, rest) = split(after_verb(&command).unwrap(), &words(program), |word| {
            word == "redis"
        })
        .unwrap();
        let (options, addresses) = portable(options);
        format!("{} | {} | {addresses:?}", options.join(" "), rest.join(" "))
    };
    assert_eq!(
        convert(
            "podman --runtime runxc run -d --ip 10.0.0.2 --name=a redis",
            "redis"
        ),
        "-d | redis | [10.0.0.2]"
    );
    assert_eq!(
        convert(
            "podman create --net a:ip=10.0.0.2,alias=b --network=c -e A=1 redis sh --ip 1",
            "sh --ip 1"
        ),
        "--network=a:alias=b --network=c -e A=1 | redis sh --ip 1 | [10.0.0.2]"
    );
    assert!(after_verb(&words("podman kube play pod.yaml")).is_err());
}
