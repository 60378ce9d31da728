//! Lists the trunk tensors of a container.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = std::env::args_os().nth(1).ok_or("usage: tensors CONTAINER")?;
    for entry in waste_format::Manifest::load(dir)?.trunk() {
        println!("{:5} {:?} {}", entry.storage.name(), entry.shape, entry.name);
    }
    Ok(())
}
