"""One build of `_xla` serves each jaxlib."""

import jax
import pytest

from jobs import ELSEWHERE, INSTALL_SECONDS, ROOT, TESTS, python_with, succeed

# Our structs and XLA's, and the members that Ringfuse uses, where it has other names for them.
STRUCTS = {
    ("Version", "Api_Version"): "major=major_version minor=minor_version",
    ("Metadata", "Metadata"): "version=api_version traits",
    ("MetadataExtension", "Metadata_Extension"): "base.type=extension_base.type metadata",
    ("ErrorArguments", "Error_Create_Args"): "message code=errc",
    ("StreamArguments", "Stream_Get_Args"): "context=ctx stream",
    ("DeviceArguments", "DeviceOrdinal_Get_Args"): "context=ctx ordinal=device_ordinal",
    ("Api", "Api"): "create_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get "
    "get_device=XLA_FFI_DeviceOrdinal_Get",
    ("Buffer", "Buffer"): "type=dtype data rank extents=dims",
    ("Buffers", "Args"): "count=size buffers=args",
    ("Buffers", "Rets"): "count=size buffers=rets",
    ("Text", "ByteSpan"): "data=ptr length=len",
    ("Scalar", "Scalar"): "value",
    ("Attributes", "Attrs"): "count=size names values=attrs",
    ("CallFrame", "CallFrame"): "head.extensions=extension_start api context=ctx arguments=args "
    "results=rets attributes=attrs",
}
TYPES = "Pred S8 S16 S32 S64 U8 U16 U32 U64 F16 F32 F64 BF16 C64 C128"


def test_our_declarations_agree_with_jaxlibs_header(tmp_path):
    claims = [
        f"int(DataType::k{each}) == XLA_FFI_DataType_{each.upper()}" for each in TYPES.split()
    ]
    claims.append("kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR")
    for (ours, theirs), members in STRUCTS.items():
        for names in (member.split("=") for member in members.split()):
            claims.append(
                f"offsetof({ours}, {names[0]}) == offsetof(XLA_FFI_{theirs}, {names[-1]})"
            )
    lines = ['#include "bindings/xla/ffi_abi.h"', '#include "xla/ffi/api/c_api.h"']
    lines += ["using namespace ringfuse::xla;", *(f"static_assert({each});" for each in claims)]
    (tmp_path / "check.cpp").write_text("\n".join(lines))
    folders = f"-I{ROOT}/csrc", "-isystem", jax.ffi.include_dir()
    succeed("c++", "-std=c++20", "-fsyntax-only", *folders, tmp_path / "check.cpp")


@pytest.mark.full
def test_the_wheel_passes_these_tests_on_the_oldest_jax(wheel, tmp_path):
    python = python_with(tmp_path, wheel, "jax==0.6.2", "optax")
    command = python, "-m", "pytest", "-qx", "-p", "no:cacheprovider", TESTS / "jax_adapter"
    assert " passed" in succeed(*command, *ELSEWHERE, cwd=ROOT, timeout=INSTALL_SECONDS)
