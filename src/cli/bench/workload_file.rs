//! Reads the element counts of a workload file, which has a row for each tensor.
//!
//! The file is a table, as a spreadsheet or pandas saves it. A plain list is a table of one column.
//! Above the rows there may be *titles*, and then a *header* that names the columns. The counts are in
//! the column `numel`, or else in the only column of numbers after the index. All else is refused.

use crate::cli::text_file;

const MAX_TENSORS: usize = 1_000_000;
const COUNT_COLUMN: &str = "numel";
/// What programs write in place of a number that they lack. Such a field is no title and no comment.
const MISSING: [&str; 11] =
    ["na", "n/a", "<na>", "null", "none", "#n/a", "#div/0!", "#name?", "#num!", "#ref!", "#value!"];

struct Row<'a> {
    number: usize,
    text: &'a str,
    /// Without the empty fields at the row's end.
    fields: Vec<String>,
}

pub fn parse(text: &str) -> Result<Vec<u64>, String> {
    let rows = read_rows(text)?;
    let (header, tensors) = skip_titles(&rows)?;
    if tensors.is_empty() {
        return Err(
            "the file lists no tensors. Write one tensor's element count on each line".into()
        );
    } else if tensors.len() > MAX_TENSORS {
        return Err(format!("the file lists more than the limit of {MAX_TENSORS} tensors"));
    }
    for row in tensors {
        row.check_is_one_tensor(header, &tensors[0])?;
    }
    let column = count_column(header, tensors)?;
    tensors.iter().map(|row| row.count(column)).collect()
}

/// Returns the rows that are neither empty nor comments.
fn read_rows(text: &str) -> Result<Vec<Row<'_>>, String> {
    let lines: Vec<_> = text_file::numbered_lines(text)
        .map(|(number, line)| (number, without_comment(line).trim_matches(' ')))
        .filter(|(_, line)| line.contains(char::is_alphanumeric))
        .take(2 * MAX_TENSORS)
        .collect();
    // Titles may have any punctuation, but the last row is a tensor's.
    let last = lines.last().map_or("", |(_, line)| line);
    let separator =
        b"\t;, ".iter().copied().find(|it| last.as_bytes().contains(it)).unwrap_or(b',');
    let table: String = lines.iter().flat_map(|&(_, line)| [line, "\n"]).collect();
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(separator).trim(csv::Trim::Fields);

    let mut rows = Vec::new();
    for (record, (number, text)) in reader.from_reader(table.as_bytes()).into_records().zip(lines) {
        let record = record.map_err(|why| format!("line {number}: {why}"))?;
        let mut row = Row { number, text, fields: record.iter().map(str::to_owned).collect() };
        if record.as_slice().contains('\n') {
            return Err(row.error("a quote is not closed"));
        }
        if separator == b' ' {
            row.fields.retain(|field| !field.is_empty());
        }
        while row.fields.pop_if(|field| field.is_empty()).is_some() {}
        rows.push(row);
    }
    Ok(rows)
}

/// A comment fills a line, or follows a lone count. Any other `#` may be part of a name.
fn without_comment(line: &str) -> &str {
    if line.split([',', ';', '\t']).next().is_some_and(is_missing) {
        return line;
    }
    match line.split_once('#') {
        Some((before, _)) if before.trim().bytes().all(|it| it.is_ascii_digit()) => before,
        _ => line,
    }
}

/// Returns the header, if there is one, and the rows of the tensors.
fn skip_titles<'r, 'a>(
    rows: &'r [Row<'a>],
) -> Result<(Option<&'r Row<'a>>, &'r [Row<'a>]), String> {
    let has_no_count = |row: &&Row<'_>| row.fields.iter().all(|it| parse_count(it).is_none());
    let names_counts = |row: &Row<'_>| row.column_named(COUNT_COLUMN).is_some();
    if let Some(at) = rows.iter().take_while(has_no_count).position(names_counts) {
        return Ok((Some(&rows[at]), &rows[at + 1..]));
    }
    let is_title = |row: &&Row<'_>| row.fields.len() == 1 && !row.has_number();
    let (titles, rows) = rows.split_at(rows.iter().take_while(is_title).count());
    let doubt = "this could be a title or a tensor. Start a title with #";
    let ends_in_number =
        |row: &&Row<'_>| row.fields[0].rsplit([' ', '\t', ';']).next().is_some_and(is_number);
    if let Some(title) = titles.iter().find(ends_in_number) {
        return Err(title.error(doubt));
    }
    let ends_in_separator = |row: &&Row<'_>| row.text.ends_with([',', ';', '\t']);
    match rows {
        [first, _, ..] if first.fields == ["0"] => Err(first.error(
            "this could be a count, or the title that pandas gives to a column with no name. \
             Remove the line",
        )),
        [first, rest @ ..] if !first.has_number() || first.is_default_header_of_pandas() => {
            Ok((Some(first), rest))
        }
        [first, ..] if first.fields.len() > 1 => match titles.last().filter(ends_in_separator) {
            // Without a header, `conv1,` could be a tensor that lacks its count.
            Some(title) => Err(title.error(doubt)),
            None => Ok((None, rows)),
        },
        _ => Ok((None, rows)),
    }
}

fn count_column(header: Option<&Row<'_>>, tensors: &[Row<'_>]) -> Result<usize, String> {
    if let Some(column) = header.and_then(|header| header.column_named(COUNT_COLUMN)) {
        return Ok(column);
    }
    let first = &tensors[0];
    let width = header.unwrap_or(first).fields.len();
    let start = if width > 1 && has_index(header, tensors) { 1 } else { 0 };
    let has_numbers = |&column: &usize| tensors.iter().any(|row| is_number(row.field(column)));
    match (start..width).filter(has_numbers).collect::<Vec<_>>()[..] {
        [] => Err(first.error("expected a count of elements, but no column has numbers")),
        [column] => Ok(column),
        _ => Err(first.error(
            "several columns have numbers. Write a count with no separators inside it, and give \
             the column of the counts the title `numel`",
        )),
    }
}

/// Whether the first column has no title, or numbers the rows.
fn has_index(header: Option<&Row<'_>>, tensors: &[Row<'_>]) -> bool {
    let counts_from = |start: u64| {
        tensors.iter().zip(start..).all(|(row, index)| parse_count(row.field(0)) == Some(index))
    };
    match header {
        Some(header) => header.field(0).is_empty() || counts_from(0) || counts_from(1),
        // The rows `1,152` and `2,304` could be two counts with separators between the thousands.
        None => counts_from(0) || counts_from(1) && !is_number(tensors[0].field(1)),
    }
}

/// Whether the field is meant as a number, even if it is no valid count: `-5`, `1 024` or `NaN`.
fn is_number(field: &str) -> bool {
    let has_only_digits = field.contains(char::is_numeric) && !field.contains(char::is_alphabetic);
    let is_bracketed = field.starts_with(['(', '[']);
    has_only_digits && !is_bracketed || field.parse::<f64>().is_ok()
}

fn is_missing(field: &str) -> bool {
    MISSING.iter().any(|it| it.eq_ignore_ascii_case(field))
}

/// pandas writes `9408.0` if the column has floats. `9.000` could be nine thousand, and is no count.
fn parse_count(field: &str) -> Option<u64> {
    field.strip_suffix(".0").or(field.strip_suffix(".00")).unwrap_or(field).parse().ok()
}

impl Row<'_> {
    fn field(&self, column: usize) -> &str {
        self.fields.get(column).map_or("", String::as_str)
    }

    fn column_named(&self, name: &str) -> Option<usize> {
        self.fields.iter().position(|field| field.eq_ignore_ascii_case(name))
    }

    /// Whether a field stands for a number, as `64 floats` and `n/a` do. Only the first field may have
    /// a number after a word, as the title `ResNet 50 sizes` has.
    fn has_number(&self) -> bool {
        let starts_with_number = self.field(0).split(' ').next().is_some_and(is_number);
        let mut later_words = self.fields.iter().skip(1).flat_map(|field| field.split(' '));
        starts_with_number
            || later_words.any(is_number)
            || self.fields.iter().any(|it| is_missing(it))
    }

    /// pandas gives its index an empty title, and columns that have no name the titles 0, 1 and so on.
    fn is_default_header_of_pandas(&self) -> bool {
        let [index, titles @ ..] = &self.fields[..] else { return false };
        index.is_empty()
            && titles.iter().zip(0..).all(|(title, n): (_, u32)| *title == n.to_string())
    }

    /// `first` is the first tensor's row.
    fn check_is_one_tensor(&self, header: Option<&Self>, first: &Self) -> Result<(), String> {
        let is_total =
            |field: &String| ["total", "total:", "sum"].contains(&&*field.to_lowercase());
        if self.fields.iter().any(is_total) {
            return Err(self.error("this could be a tensor or a total. Remove or rename the row"));
        }
        let model = header.unwrap_or(first);
        let is_wider = self.fields.len() > model.fields.len();
        if is_wider && model.fields.len() == 1 && self.fields.iter().all(|it| is_number(it)) {
            Err(self.error(
                "this could be one count or several. Write one count on each line, with no \
                 separators inside it",
            ))
        } else if is_wider {
            Err(self.error(&format!("this row has more fields than line {}", model.number)))
        } else if header.is_none() && self.fields.len() < first.fields.len() {
            // A header would tell which fields are missing.
            Err(self.error(&format!("this row has fewer fields than line {}", first.number)))
        } else {
            Ok(())
        }
    }

    fn count(&self, column: usize) -> Result<u64, String> {
        parse_count(self.field(column))
            .ok_or_else(|| self.error("expected a count of elements, written only with digits"))
    }

    fn error(&self, why: &str) -> String {
        let start: String = self.text.trim().chars().take(60).collect();
        format!("line {}, {start:?}: {why}", self.number)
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
            ",0,1\n0,conv1,9408\n1,bn1,64\n",
            ",numel\n7,9408\n3,64\n",
            "0,9408\n1,64\n",
            "1,conv1,9408\n2,bn1,64\n",
            "layer,size\n1,9408\n2,64\n",
            ",name,numel\n0,conv1,9408.0\n1,bn1,64.0\n",
            "conv1 9408\nbn1   64\n",
            "conv1\t9408\r\n\r\nbn1\t64\r\n",
            "My model;;\nName;Dimensions;NUMEL\nconv1;4;9408\n;;\nbn1;1;64\n",
            "name,shape,size\nconv1,\"(64, 3, 7, 7)\",9408\nbn1,\"(64,)\",64\n",
            "name,numel,note\n0.weight,9408,large\n1.bias,64\n",
            "0.weight,9408\n1.bias,64\n",
            "ResNet 50 sizes\n9408\n64\n",
            "Element counts\n9408\n64# the bias\n",
            "9408,\n64\n",
        ] {
            assert_eq!(parse(text), Ok(vec![9408, 64]), "{text:?}");
        }
    }

    #[test]
    fn a_hash_in_a_name_starts_no_comment() {
        assert_eq!(parse("conv #1,100\nconv #2,200\n"), Ok(vec![100, 200]));
        assert_eq!(parse("# sizes\rname,numel\rconv # 1,100\r# bn,5\rfc,7"), Ok(vec![100, 7]));
    }

    #[test]
    fn doubtful_rows_are_refused_with_their_line() {
        for (text, expected) in [
            ("NaN\n64\n", "line 1, \"NaN\": expected a count"),
            ("numel\n64\nNaN\n", "line 3, \"NaN\": expected a count"),
            (",numel\n0,\n1,64\n", "line 2, \"0,\": expected a count"),
            ("1,024\n2,048\n", "line 1, \"1,024\": several columns have numbers"),
            ("size\n1,152\n2,304\n", "line 2, \"1,152\": several columns have numbers"),
            ("numel\n1,024\n2,048\n", "line 2, \"1,024\": this could be one count or several"),
            ("1,024\n64\n", "line 2, \"64\": this row has fewer fields than line 1"),
            ("1 024\n64\n", "line 1, \"1 024\": expected a count"),
            ("1024,00\n64,00\n", "line 1, \"1024,00\": several columns have numbers"),
            ("ResNet sizes\n9408 64\n", "line 2, \"9408 64\": several columns have numbers"),
            ("name;numel\na;64\nb;1024,50\n", "line 3, \"b;1024,50\": expected a count"),
            ("name,numel\na,64\nb,1,024\n", "line 3, \"b,1,024\": this row has more fields"),
            ("conv1 64 3 7 7\n", "line 1, \"conv1 64 3 7 7\": several columns have numbers"),
            ("name;rank;elements\na;4;9408\n", "line 2, \"a;4;9408\": several columns have"),
            (",name,shape\n0,a,\"(64, 3)\"\n1,b,\"(64,)\"\n", "line 2"),
            (",numel\n0,\"9,408\"\n1,\"1,024\"\n", "line 2"),
            ("0,\"9,408\"\n1,\"1,024\"\n", "line 1"),
            ("name,numel\nconv1,\nbn1,64\n", "line 2, \"conv1,\": expected a count"),
            ("name,size\nconv1,\nbn1,64\n", "line 2, \"conv1,\": expected a count"),
            (
                "name,numel\na,8\nTotal,8\n",
                "line 3, \"Total,8\": this could be a tensor or a total",
            ),
            ("word embeddings 9408\nbn1 64\n", "line 2, \"bn1 64\": this row has fewer fields"),
            ("conv1 9408\n64\n", "line 1, \"conv1 9408\": this could be a title or a tensor"),
            ("9408 floats\n64\n", "line 1, \"9408 floats\": expected a count"),
            ("0\n9408\n64\n", "line 1, \"0\": this could be a count, or the title"),
            ("name,numel\nconv1,about 9408\nbn1,64\n", "line 2"),
            ("conv1,\nbn1,64\n", "line 1, \"conv1,\": this could be a title or a tensor"),
            ("conv1,n/a\nbn1,64\n", "line 1, \"conv1,n/a\": expected a count"),
            ("conv1,about 9408\nbn1,64\n", "line 1, \"conv1,about 9408\": expected a count"),
            ("9408\n#DIV/0!\n64\n", "line 2, \"#DIV/0!\": expected a count"),
            ("9.000\n", "line 1, \"9.000\": expected a count"),
            ("a,\"64\nb,8\n", "line 1, \"a,\\\"64\": a quote is not closed"),
        ] {
            let error = parse(text).expect_err(text);
            assert!(error.starts_with(expected), "{text:?}: {error}");
        }
    }
}
