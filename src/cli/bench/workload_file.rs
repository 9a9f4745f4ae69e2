//! Reads the element counts of a workload file. The file is a plain list of counts, or a table that has
//! the counts in one of its columns, as a spreadsheet or pandas saves it. `#` starts a comment.

const MAX_TENSORS: usize = 1_000_000;
/// If several columns have numbers, the counts are in the one whose title has one of these words.
const COUNT_TITLES: [&str; 7] = ["numel", "element", "count", "size", "length", "param", "weights"];
/// What programs write for a missing value. Such a field is neither a title nor a name.
const MISSING: [&str; 8] = ["nan", "na", "n/a", "<na>", "null", "none", "inf", "infinity"];

struct Row<'a> {
    number: usize,
    text: &'a str,
    fields: Vec<String>,
}

pub fn parse(text: &str) -> Result<Vec<u64>, String> {
    let rows = split(text)?;
    let is_title = |row: &Row<'_>| {
        // pandas gives columns that have no name the titles 0, 1 and so on, and its index an empty title.
        row.fields.len() > 1 && row.fields[0].is_empty() && row.fields[1] == "0"
            || row.fields.iter().all(|field| field.is_empty() || is_name(field))
    };
    let is_heading = |row: &Row<'_>| {
        row.fields.iter().filter(|field| is_name(field)).count() > 1
            && row.fields.iter().rfind(|field| !field.is_empty()).is_some_and(|last| is_name(last))
            && !is_title(row)
            && row.fields.iter().all(|field| field.len() <= 4 || !is_number(field))
    };
    // A row such as `conv1,` or `conv1,unknown` that follows the columns' titles lacks its count.
    let lacks_count = |at: usize| {
        let is_full =
            |row: &Row<'_>| row.fields.len() > 1 && row.fields[1..].iter().all(|it| !it.is_empty());
        at > 0
            && is_full(&rows[at - 1])
            && (rows[at].fields.last().is_some_and(String::is_empty)
                || rows[at].fields.len() == rows[at - 1].fields.len()
                    && rows[at - 1].fields[1..].iter().any(|it| is_about_counts(it))
                    && !rows[at].fields.iter().any(|it| is_about_counts(it)))
    };
    let mut start =
        (0..rows.len()).find(|&at| !is_title(&rows[at]) || lacks_count(at)).unwrap_or(rows.len());
    if let [first, _, ..] = &rows[..]
        && first.fields == ["0"]
    {
        return Err(first.error("this could be a count, or the title that pandas gives to a column with no name. Remove the line"));
    }
    // A heading may have a number in it, as `ResNet 50 layer sizes` has. The rows after it then look different.
    if let [first, second, ..] = &rows[start..]
        && is_heading(first)
        && !is_heading(second)
    {
        start += 1 + rows[start + 1..].iter().take_while(|row| is_title(row)).count();
    }
    let (titles, rows) = rows.split_at(start);
    let mut counts = Vec::new();
    match count_column(titles.last(), rows)? {
        Some(column) => {
            rows.iter().try_for_each(|row| row.count(column).map(|count| counts.push(count)))?
        }
        None => rows.iter().try_for_each(|row| row.list().map(|list| counts.extend(list)))?,
    }
    let is_total = |field: &String| ["total", "total:", "sum"].contains(&&field.to_lowercase()[..]);
    if let (Some(row), Some((&last, others))) = (rows.last(), counts.split_last())
        && row.fields.iter().any(is_total)
    {
        if others.iter().copied().fold(0, u64::saturating_add) != last {
            return Err(row.error("this looks like a total, but is not the sum of the counts. Remove or rename the row"));
        }
        counts.pop();
    }
    match counts.len() {
        0 => Err("the file lists no tensors. Write one tensor's element count on each line".into()),
        1..=MAX_TENSORS => Ok(counts),
        _ => Err(format!("the file lists more than the limit of {MAX_TENSORS} tensors")),
    }
}

/// Returns the rows that are not empty. The separator is that of the last row.
fn split(text: &str) -> Result<Vec<Row<'_>>, String> {
    let lines = text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r'));
    let lines = lines
        .map(|line| line.split(" #").next().filter(|it| !it.starts_with('#')).unwrap_or_default());
    let lines: Vec<_> = (1..)
        .zip(lines)
        .filter(|(_, line)| line.contains(char::is_alphanumeric))
        .take(2 * MAX_TENSORS)
        .collect();
    let last = lines.last().map_or("", |(_, line)| line.trim());
    let separator =
        [b';', b'\t', b','].into_iter().find(|&it| last.as_bytes().contains(&it)).unwrap_or(b' ');
    let all: String = lines.iter().flat_map(|(_, line)| [line.trim_matches(' '), "\n"]).collect();
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(separator).trim(csv::Trim::Fields);
    let mut rows = Vec::new();
    for (record, &(number, text)) in reader.from_reader(all.as_bytes()).into_records().zip(&lines) {
        let record = record.map_err(|why| format!("line {number}: {why}"))?;
        let fields = record.iter().filter(|field| separator != b' ' || !field.is_empty());
        let row = Row { number, text, fields: fields.map(str::to_owned).collect() };
        if row.fields.iter().any(|field| field.contains('\n')) {
            return Err(row.error("a quote is not closed"));
        }
        rows.push(row);
    }
    Ok(rows)
}

/// The column of the counts, or `None` if the file is a plain list in which every number is a count.
fn count_column(title: Option<&Row<'_>>, rows: &[Row<'_>]) -> Result<Option<usize>, String> {
    let Some(first) = rows.first() else { return Ok(None) };
    let is_index = |column: usize| {
        let counts_from = |start| {
            rows.iter()
                .zip(start..)
                .all(|(row, at): (_, usize)| row.field(column) == at.to_string())
        };
        let title = title.map(|title| title.field(column).to_lowercase());
        let is_untitled =
            title.is_some_and(|it| it.is_empty() || it == "index" || it.starts_with("unnamed"));
        column == 0 && (is_untitled || rows.len() > 1 && (counts_from(0) || counts_from(1)))
    };
    let has_numbers =
        |column: &usize| rows.iter().any(|row| row.field(*column).parse::<f64>().is_ok());
    let mut columns: Vec<_> = (0..first.fields.len()).filter(has_numbers).collect();
    let has_index = first.fields.iter().skip(1).any(|it| !it.is_empty())
        && columns.first() == Some(&0)
        && is_index(0)
        || columns.len() > 1 && is_index(columns[0]);
    columns.drain(..usize::from(has_index));
    // Above a row of numbers, words with spaces between them are a heading, and not the titles of the columns.
    let is_heading = |title: &Row<'_>| {
        !title.text.contains([',', ';', '\t']) && first.fields.iter().all(|it| is_number(it))
    };
    let title = title.filter(|it| {
        it.fields.len() > 1 && it.fields.len() == first.fields.len() && !is_heading(it)
    });

    if title.is_none()
        && !has_index
        && first.fields.iter().all(|field| field.is_empty() || is_number(field))
    {
        return Ok(None);
    }
    if let Some(row) =
        rows.iter().find(|row| row.fields.iter().skip(first.fields.len()).any(|it| !it.is_empty()))
    {
        return Err(row.error(&format!("this row has more fields than line {}", first.number)));
    }
    let named: Vec<_> = columns
        .iter()
        .copied()
        .filter(|&at| title.is_some_and(|it| is_about_counts(it.field(at))))
        .collect();
    match (&columns[..], &named[..]) {
        ([], _) => Ok(Some(first.fields.len() - 1)),
        (&[column], _) | (_, &[column]) => Ok(Some(column)),
        _ => Err(first.error("several columns have numbers. Give only the column of the element counts the title `numel`")),
    }
}

fn is_about_counts(title: &str) -> bool {
    COUNT_TITLES.iter().any(|word| title.to_lowercase().contains(word))
}

fn is_number(field: &str) -> bool {
    field.starts_with(|it: char| it.is_ascii_digit())
}

fn is_name(field: &str) -> bool {
    field.starts_with(char::is_alphabetic) && !MISSING.contains(&&field.to_lowercase()[..])
}

impl Row<'_> {
    fn field(&self, column: usize) -> &str {
        self.fields.get(column).map_or("", String::as_str)
    }

    fn count(&self, column: usize) -> Result<u64, String> {
        self.parse(self.field(column))
    }

    /// The counts of a row of a plain list, in which separators may be mixed.
    fn list(&self) -> Result<Vec<u64>, String> {
        let is_separator = |it: char| it.is_whitespace() || matches!(it, ',' | ';' | '"');
        let content = self.text.split('#').next().unwrap_or_default();
        let fields: Vec<_> = content.split(is_separator).filter(|it| !it.is_empty()).collect();
        // "2,048,000" may be one number with separators between its thousands, and "1024,00" has a decimal comma.
        if let [first, rest @ ..] = &fields[..]
            && !rest.is_empty()
            && (first.len() <= 3 && rest.iter().all(|it| it.len() == 3)
                || rest.iter().any(|it| it.len() > 1 && it.starts_with('0'))
                || rest == ["0"] && content.contains(",0"))
        {
            let advice = "Write one count on each line, with no separators inside it";
            return Err(self.error(&format!("this could be one count or several. {advice}")));
        }
        fields.into_iter().map(|field| self.parse(field)).collect()
    }

    /// pandas writes `9408.0` if the column has floats. `9.000` could be nine thousand, and is refused.
    fn parse(&self, field: &str) -> Result<u64, String> {
        let digits = field.strip_suffix(".0").or(field.strip_suffix(".00")).unwrap_or(field);
        digits
            .parse()
            .map_err(|_| self.error("expected a count of elements, written only with digits"))
    }

    fn error(&self, why: &str) -> String {
        format!(
            "line {}, {:?}: {why}",
            self.number,
            self.text.trim().chars().take(60).collect::<String>()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn tables_give_their_column_of_counts() {
        for text in [
            ",numel\n0,9408\n1,64\n",
            ",0\n0,9408\n1,64\n",
            ",numel\n7,9408\n3,64\n",
            "0,9408\n1,64\n",
            ",name,numel\n0,conv1,9408.0\n1,bn1,64.0\n",
            "conv1 9408\nbn1   64\n",
            "conv1\t9408\r\n\r\nbn1\t64\r\n",
            "My model;;\nName;Dimensions;Elements\nconv1;4;9408\n;;\nbn1;1;64\n",
            "name,shape,size\nconv1,\"(64, 3, 7, 7)\",9408\nbn1,\"(64,)\",64\n",
            "name,numel\n0.weight,9408\n1.bias,64\n",
            "ResNet sizes\n9408 64\n",
            "name,numel\nconv1,9408\nbn1,64\nTotal,9472\n",
            "ResNet 50 sizes\n9408\n64\n",
            "Element counts\n9408\n64# the bias\n",
        ] {
            assert_eq!(parse(text), Ok(vec![9408, 64]), "{text:?}");
        }
    }

    #[test]
    fn doubtful_rows_are_refused_with_their_line() {
        for (text, expected) in [
            ("NaN\n64\n", "line 1, \"NaN\": expected a count"),
            ("numel\n64\nNaN\n", "line 3, \"NaN\": expected a count"),
            (",numel\n0,\n1,64\n", "line 2, \"0,\": expected a count"),
            ("1024,00\n64,00\n", "line 1, \"1024,00\": this could be one count or several"),
            ("name;numel\na;64\nb;1024,50\n", "line 3, \"b;1024,50\": expected a count"),
            ("name,numel\na,64\nb,1,024\n", "line 3, \"b,1,024\": this row has more fields"),
            ("conv1 64 3 7 7\n", "line 1, \"conv1 64 3 7 7\": several columns have numbers"),
            (",name,shape\n0,a,\"(64, 3)\"\n1,b,\"(64,)\"\n", "line 2"),
            (",numel\n0,\"9,408\"\n1,\"1,024\"\n", "line 2"),
            ("name,numel\nconv1,\nbn1,64\n", "line 2, \"conv1,\": expected a count"),
            ("word embeddings 9408\nbn1 64\n", "line 1"),
            ("0\n9408\n64\n", "line 1, \"0\": this could be a count, or the title"),
            ("name,numel\nconv1,about 9408\nbn1,64\n", "line 2"),
            ("9.000\n", "line 1, \"9.000\": expected a count"),
            ("a,\"64\nb,8\n", "line 1, \"a,\\\"64\": a quote is not closed"),
        ] {
            let error = parse(text).expect_err(text);
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
