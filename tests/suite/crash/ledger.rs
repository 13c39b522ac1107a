//! One file that every process appends to, so that its lines are in the order of events:
//! `EVENT KEY PID [IS_RECOVERY]`. A kill is noted just before it happens.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::Write,
};

use tempfile::NamedTempFile;

pub(super) struct Ledger(NamedTempFile);

#[derive(Default)]
struct Key<'a> {
    /// The process of the latest run, and whether that run has ended.
    holder: Option<(&'a str, bool)>,
    is_answered: bool,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self(tempfile::Builder::new().append(true).tempfile().unwrap())
    }

    pub(super) fn file(&self) -> fs::File {
        self.0.as_file().try_clone().unwrap()
    }

    pub(super) fn note(&self, event: &str, key: &str, pid: i32) {
        self.0.as_file().write_all(format!("{event} {key} {pid}\n").as_bytes()).unwrap();
    }

    pub(super) fn started(&self) -> HashSet<String> {
        let text = fs::read_to_string(&self.0).unwrap();
        text.lines()
            .filter_map(|line| {
                Some(
                    line.strip_prefix("start ")
                        .or(line.strip_prefix("step "))?
                        .split(' ')
                        .next()?
                        .to_owned(),
                )
            })
            .collect()
    }

    /// Returns how many steps ran again. A step's line ends in its name.
    pub(super) fn check_steps(&self) -> usize {
        let (text, mut finished, mut repeats) =
            (fs::read_to_string(&self.0).unwrap(), HashMap::new(), 0);
        for line in text.lines().map(|line| Vec::from_iter(line.split(' '))) {
            match line[..] {
                ["finished", key, _, _, name] => drop(finished.insert((key, name), true)),
                ["step", key, _, is_told, name] => {
                    let earlier = finished.insert((key, name), false);
                    assert_ne!(earlier, Some(true), "{key}: the finished step {name} ran again");
                    assert!(
                        earlier.is_none() || is_told == "true",
                        "{key}: {name} ran again, and was not told"
                    );
                    repeats += usize::from(earlier.is_some());
                }
                _ => {}
            }
        }
        println!(
            "{} kills, {} steps, {repeats} repeats, all told",
            text.matches("kill - ").count(),
            finished.len()
        );
        repeats
    }

    /// Returns how many runs were cut short.
    pub(super) fn check(&self) -> usize {
        let text = fs::read_to_string(&self.0).unwrap();
        let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split(' ').collect()).collect();
        let count = |event| lines.iter().filter(|line| line[0] == event).count();
        // Where a key's requests went without being answered.
        let mut unanswered = HashMap::<&str, Vec<&str>>::new();
        for line in lines.iter().filter(|line| matches!(line[0], "lost" | "reset")) {
            unanswered.entry(line[1]).or_default().push(line[2]);
        }

        let (mut keys, mut killed) = (HashMap::<&str, Key>::new(), HashSet::new());
        let (mut recoveries, mut reruns, mut cut_short) = (0, 0, 0);
        for line in &lines {
            let (event, name, pid) = (line[0], line[1], line[2]);
            if event == "kill" {
                killed.insert(pid);
                continue;
            }
            let key = keys.entry(name).or_default();
            match event {
                "answer" => key.is_answered = true,
                "end" => assert_eq!(
                    key.holder.replace((pid, true)),
                    Some((pid, false)),
                    "runs of {name} overlap"
                ),
                "start" => {
                    assert!(!key.is_answered, "{name} ran after a client had its response");
                    let is_recovery = line[3] == "true";
                    if let Some((holder, has_ended)) = key.holder.replace((pid, false)) {
                        assert!(killed.contains(holder), "{name} ran again while its holder lived");
                        assert!(is_recovery, "{name} ran again, and was not told");
                        (reruns, cut_short) = (reruns + 1, cut_short + usize::from(!has_ended));
                    }
                    let met_a_kill =
                        unanswered.get(name).is_some_and(|p| p.iter().any(|p| killed.contains(p)));
                    assert!(met_a_kill || !is_recovery, "{name} is flagged, but met no kill");
                    recoveries += usize::from(is_recovery);
                }
                _ => {}
            }
        }
        println!(
            "{} kills, {} resets, {} keys, {} answers, {} runs, {recoveries} flagged as recoveries, \
             {reruns} of them second runs, {cut_short} of those after a kill inside the handler",
            count("kill"),
            count("reset"),
            keys.len(),
            count("answer"),
            count("start"),
        );
        cut_short
    }
}
