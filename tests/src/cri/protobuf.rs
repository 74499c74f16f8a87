//! As much of protobuf as the tests need. A generated client would take minutes to compile.

#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A message whose first field is this text or message.
pub fn of(first: impl AsRef<[u8]>) -> Message {
    Message::default().with(1, first)
}

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value > 127 {
            self.0.push(value as u8 | 128);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn with_number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    /// Messages that are given for one field are merged.
    pub fn with(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let value = value.as_ref();
        let mut this = self.varint(field << 3 | 2).varint(value.len() as u64);
        this.0.extend(value);
        this
    }

    /// The field at this path of field numbers, as a number and as bytes.
    fn find(&self, path: &[u64]) -> (u64, &[u8]) {
        path.iter()
            .fold((0, &self.0[..]), |(_, mut rest), &wanted| {
                while !rest.is_empty() {
                    let (key, number) = (take_varint(&mut rest), take_varint(&mut rest));
                    assert!(matches!(key & 7, 0 | 2), "a field of fixed width");
                    let length = if key & 7 == 2 { number } else { 0 };
                    let bytes = rest.split_off(..length as usize).unwrap();
                    if key >> 3 == wanted {
                        return (number, bytes);
                    }
                }
                (0, &[])
            })
    }

    pub fn number(&self, path: &[u64]) -> u64 {
        self.find(path).0
    }

    pub fn text(&self, path: &[u64]) -> String {
        String::from_utf8_lossy(self.find(path).1).trim().to_owned()
    }
}

fn take_varint(bytes: &mut &[u8]) -> u64 {
    let length = 1 + bytes.iter().position(|byte| byte & 128 == 0).unwrap();
    let digits = bytes.split_off(..length).unwrap().iter().rev();
    digits.fold(0, |value, digit| value << 7 | u64::from(digit & 127))
}
