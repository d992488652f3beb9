#include "codegen/amd_metadata.h"

#include <llvm/BinaryFormat/MsgPackDocument.h>
#include <llvm/Object/ELF.h>

#include <map>

#include "support/error.h"

namespace tile::codegen {
namespace {

std::map<std::string, uint64_t> resources(const std::string& object) {
  const auto file = llvm::cantFail(llvm::object::ELF64LEFile::create(object));
  llvm::msgpack::Document metadata;
  for (const auto& section : llvm::cantFail(file.sections())) {
    if (section.sh_type != llvm::ELF::SHT_NOTE) continue;
    llvm::Error error = llvm::Error::success();
    for (const auto& note : file.notes(section, error)) {
      if (note.getType() != llvm::ELF::NT_AMDGPU_METADATA) continue;
      ensure(metadata.readFromBlob(note.getDescAsStringRef(section.sh_addralign), false),
             "LLVM's metadata can be read");
    }
    llvm::cantFail(std::move(error));
  }
  std::map<std::string, uint64_t> numbers;
  for (const auto& [name, value] : metadata.getRoot().getMap()["amdhsa.kernels"].getArray()[0].getMap()) {
    if (value.getKind() == llvm::msgpack::Type::UInt) numbers[name.getString().drop_front().str()] = value.getUInt();
  }
  return numbers;
}

}  // namespace

std::string resource_report(const std::string& object) {
  std::string report;
  for (const auto& [name, number] : resources(object)) report += format("{}: {}\n", name, number);
  return report;
}

uint64_t scratch_bytes(const std::string& object) { return resources(object).at("private_segment_fixed_size"); }

}  // namespace tile::codegen
