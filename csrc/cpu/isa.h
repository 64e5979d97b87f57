// Chooses the instruction set at run time.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace linattn::cpu {

// From the narrowest to the widest. The last two share one build of the kernels.
enum class Isa : std::uint8_t { kPortable, kAvx2, kAvx512, kAvx512Bf16 };

std::string_view name_of(Isa isa);

// Which of the x86 extensions that the kernels use this processor has, by the compiler's names.
std::vector<std::string_view> processor_features();

// The instruction sets that a processor with these features can run, from the narrowest on.
std::vector<Isa> supported_isas(
    const std::vector<std::string_view>& features = processor_features());

// The widest supported one that `cap`, a name or empty, allows. Throws on an unknown name.
Isa choose_isa(std::string_view cap);

// The choice under LINATTN_CPU_ISA, made once.
Isa default_isa();

}  // namespace linattn::cpu
