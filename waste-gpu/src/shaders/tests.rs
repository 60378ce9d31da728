//! Every shader is valid, and can be translated for Metal and DirectX 12.

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::{Format, Kernel, Shader};

fn all_shaders() -> Vec<Shader> {
    let plain = [Format::F32, Format::Bf16, Format::Q3, Format::Q4, Format::Q8, Format::Mxfp4];
    let mut shaders = vec![Shader::Prepare, Shader::Combine];
    for format in plain.into_iter().chain([2, 3, 4].map(Format::Trellis)) {
        let kernels = [Kernel::PlainTile, Kernel::SubgroupVector, Kernel::PlainVector];
        let packed = format.is_integer().then_some(Kernel::PackedTile);
        shaders.extend(kernels.into_iter().chain(packed).map(|k| Shader::Product(k, format)));
    }
    shaders
}

#[test]
fn every_shader_translates_to_msl_and_hlsl() {
    for shader in all_shaders() {
        let source = shader.source();
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));
        // The plain shaders must need nothing that an old adapter lacks.
        let (capabilities, shader_model) = match shader {
            Shader::Product(Kernel::SubgroupVector | Kernel::PackedTile, _) => {
                (Capabilities::SUBGROUP, hlsl::ShaderModel::V6_4)
            }
            _ => (Capabilities::empty(), hlsl::ShaderModel::V5_1),
        };
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));

        let options = msl::Options { lang_version: (2, 2), ..Default::default() };
        let (metal, written) =
            msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(
            written.entry_point_names[0].is_ok() && metal.contains("kernel void"),
            "{shader:?}"
        );

        let (options, mut directx) =
            (hlsl::Options { shader_model, ..Default::default() }, String::new());
        let written = hlsl::Writer::new(&mut directx, &options, &Default::default())
            .write(&module, &info, None)
            .unwrap();
        assert!(
            written.entry_point_names[0].is_ok() && directx.contains("numthreads"),
            "{shader:?}"
        );
        let is_packed = matches!(shader, Shader::Product(Kernel::PackedTile, _));
        assert_eq!(directx.contains("dot4add_i8packed"), is_packed, "{shader:?}");
    }
}
