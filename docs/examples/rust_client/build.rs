//! Generates the client from collector.proto, which is all that this program takes from distrl.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::var("DISTRL_PROTO_DIR").unwrap_or("../../../distrl/clients".into());
    let files = protox::compile(["collector.proto"], [folder])?;
    tonic_build::configure().build_server(false).compile_fds(files)?;
    Ok(())
}
