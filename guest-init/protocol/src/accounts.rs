//! An image's users and groups. The host needs them for `USER`, and the guest for commands and files.

use std::io::Read;

/// An image can put anything at these paths, an endless device included.
const MAX_LEN: u64 = 4 << 20;

/// The texts of /etc/passwd and /etc/group.
pub struct Accounts {
    passwd: String,
    group: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

/// The fields of each line, with the ID that is its third.
fn rows(text: &str) -> impl Iterator<Item = (Vec<&str>, u32)> {
    text.lines().filter_map(|line| {
        let fields: Vec<_> = line.split(':').collect();
        let id = fields.get(2)?.parse().ok()?;
        Some((fields, id))
    })
}

fn name_of(text: &str, wanted: u32) -> String {
    let found = rows(text).find(|(_, id)| *id == wanted);
    found.map_or_else(|| wanted.to_string(), |(fields, _)| fields[0].to_owned())
}

/// A number needs no line, and neither does root.
fn find<'a>(text: &'a str, word: &str) -> Option<(Vec<&'a str>, u32)> {
    let number = word.parse().ok().or((word == "root").then_some(0));
    let found = rows(text).find(|(fields, id)| fields[0] == word || Some(*id) == number);
    found.or_else(|| Some((Vec::new(), number?)))
}

impl Accounts {
    /// `open` takes a path in the image, which need not have these files.
    pub fn read<F: Read>(open: impl Fn(&'static str) -> Option<F>) -> Self {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
            let mut text = Vec::new();
            let _ = open(path).map(|file| file.take(MAX_LEN).read_to_end(&mut text));
            String::from_utf8_lossy(&text).into_owned()
        });
        Self { passwd, group }
    }

    /// Takes `USER` or `USER:GROUP`, each a name or a number.
    pub fn find(&self, text: &str) -> Option<Account> {
        let (user, group) = text.split_once(':').unzip();
        let user = user.unwrap_or(text);
        let (fields, uid) = find(&self.passwd, user)?;
        let name = fields.first().copied().unwrap_or(user);
        let has_it = |(fields, _): &(Vec<&str>, u32)| {
            (fields.get(3)).is_some_and(|members| members.split(',').any(|it| it == name))
        };
        let own_group = fields.get(3).and_then(|gid| gid.parse().ok());
        let home = fields.get(5).filter(|home| home.starts_with('/'));
        Some(Account {
            name: name.to_owned(),
            uid,
            gid: match group {
                Some(group) => find(&self.group, group)?.1,
                None => own_group.unwrap_or(0),
            },
            groups: rows(&self.group).filter(has_it).map(|row| row.1).collect(),
            home: home.copied().unwrap_or("/").to_owned(),
        })
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_of(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_of(&self.group, gid)
    }
}

#[test]
fn users_and_groups_are_found_by_name_or_number() {
    let accounts = Accounts {
        passwd: "#\nweb:x:10:11::/srv:/bin/sh\r\nalso:x:10:0::/tmp:\n".into(),
        group: "web:x:11:\nlogs:x:4:other,web\nwebs:x:5:webs\n".into(),
    };
    let find = |text| {
        let found = accounts.find(text)?;
        Some((found.uid, found.gid, found.groups, found.home))
    };
    assert_eq!(find("web"), Some((10, 11, vec![4], "/srv".into())));
    assert_eq!(find("10"), find("web"));
    assert_eq!(find("web:logs").unwrap().1, 4);
    assert_eq!(find("77:78"), Some((77, 78, vec![], "/".into())));
    assert_eq!(find("root"), Some((0, 0, vec![], "/".into())));
    assert_eq!((find("nobody"), find("web:none")), (None, None));
    let names = [accounts.user_name(10), accounts.group_name(9)];
    assert_eq!(names, ["web", "9"]);
}
