//! The `ringfuse` command.

fn main() -> std::io::Result<std::process::ExitCode> {
    let command = vec![std::env::current_exe()?.into()];
    Ok(ringfuse::cli::main(command, std::env::args_os().skip(1).collect()).into())
}
