//! The regular expressions that say no more than a pattern with `*` can.

/// Splits `/expression/flags result` into the expression, the flags and the result.
pub fn split_line(line: &str) -> Option<(&str, &str, &str)> {
    let delimiter = line.chars().next().filter(|c| c.is_ascii_punctuation() && *c != '!')?;
    let mut is_escaped = false;
    let is_end = |c: char| {
        let is_end = c == delimiter && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        is_end
    };
    let (expression, rest) = line[1..].split_once(is_end)?;
    let (flags, result) = rest.split_once(char::is_whitespace)?;
    Some((expression, flags, result.trim()))
}

/// One pattern for each alternative. `None` if wildcards cannot express the expression.
pub fn patterns(expression: &str) -> Option<Vec<String>> {
    let (mut rest, start) = expression.strip_prefix('^').map_or((expression, "*"), |rest| (rest, ""));
    let mut patterns = vec![start.to_owned()];
    while !rest.is_empty() {
        if rest == "$" {
            return Some(tidied(patterns));
        }
        let (choices, after) = match rest.strip_prefix('(') {
            Some(group) => {
                let (inside, after) = group.split_once(')')?;
                (inside.split('|').map(whole).collect::<Option<Vec<String>>>()?, after)
            }
            None => atom(rest).map(|(text, after)| (vec![text], after))?,
        };
        if patterns.len() * choices.len() > 100 {
            return None;
        }
        patterns =
            patterns.iter().flat_map(|start| choices.iter().map(move |choice| format!("{start}{choice}"))).collect();
        rest = after;
    }
    Some(tidied(patterns.into_iter().map(|pattern| pattern + "*").collect()))
}

fn tidied(patterns: Vec<String>) -> Vec<String> {
    let tidy = |pattern: String| {
        let mut chars: Vec<char> = pattern.chars().collect();
        chars.dedup_by(|a, b| *a == '*' && *b == '*');
        chars.into_iter().collect()
    };
    patterns.into_iter().map(tidy).collect()
}

fn whole(mut rest: &str) -> Option<String> {
    let mut pattern = String::new();
    while !rest.is_empty() {
        let (text, after) = atom(rest)?;
        pattern += &text;
        rest = after;
    }
    Some(pattern)
}

fn atom(text: &str) -> Option<(String, &str)> {
    const KNOWN: [(&str, &str); 9] = [
        (".*", "*"),
        (".+", "?*"),
        (".", "?"),
        (r"\s+", " "),
        (" +", " "),
        ("[[:space:]]+", " "),
        (r":\s*", ": "),
        (": *", ": "),
        (":[[:space:]]*", ": "),
    ];
    if let Some(found) =
        KNOWN.iter().find_map(|(expression, pattern)| Some((pattern.to_string(), text.strip_prefix(expression)?)))
    {
        return Some(found);
    }
    let mut chars = text.chars();
    let literal = match chars.next()? {
        '\\' => chars.next().filter(|c| c.is_ascii_punctuation() && !"*?{}".contains(*c))?,
        c if "^$|()[]{}*+?".contains(c) => return None,
        c => c,
    };
    Some((literal.into(), chars.as_str()))
}
