// Turns tensors of any layout and dtype into calls on plain memory.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/SmallVector.h>

#include <cmath>
#include <cstdint>
#include <forward_list>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <utility>
#include <vector>

#include "backend.h"
#include "outcome.hpp"

namespace tutti {

// Returns nothing for a dtype that tutti can move, but not reduce.
inline std::optional<tutti_type> typeOf(at::ScalarType dtype) {
  switch (dtype) {
    case at::kChar: return TUTTI_INT8;
    case at::kByte: return TUTTI_UINT8;
    case at::kShort: return TUTTI_INT16;
    case at::kInt: return TUTTI_INT32;
    case at::kUInt32: return TUTTI_UINT32;
    case at::kLong: return TUTTI_INT64;
    case at::kUInt64: return TUTTI_UINT64;
    case at::kHalf: return TUTTI_FLOAT16;
    case at::kBFloat16: return TUTTI_BFLOAT16;
    case at::kFloat: return TUTTI_FLOAT32;
    case at::kDouble: return TUTTI_FLOAT64;
    case at::kBool: return TUTTI_BOOL;
    case at::kFloat8_e4m3fn: return TUTTI_FLOAT8_E4M3;
    case at::kFloat8_e5m2: return TUTTI_FLOAT8_E5M2;
    default: return std::nullopt;
  }
}

// An element of a tensor travels as `width` of `type`.
struct Element {
  tutti_type type;
  size_t width;

  static Element of(at::ScalarType dtype) {
    if (const auto type = typeOf(c10::toRealValueType(dtype))) {
      return {.type = *type, .width = c10::isComplexType(dtype) ? 2U : 1U};
    }
    return {.type = TUTTI_UINT8, .width = c10::elementSize(dtype)};
  }
};

inline std::string nameOf(at::ScalarType dtype) { return c10::str("torch.", c10::getDtypeNames(dtype).first); }

// Plain memory, in one piece or in a block for each rank. The default is none, as away from a root.
struct Buffer {
  std::optional<at::ScalarType> dtype;
  void* data = nullptr;
  void* const* blocks = nullptr;

  Buffer() = default;
  Buffer(const at::Tensor& plain) : dtype(plain.scalar_type()), data(plain.data_ptr()) {}
};

// A collective, with lengths in its tensors' own elements.
struct Call {
  tutti_operation operation;
  Buffer dst, src;
  int64_t count = 0;
  const c10d::ReduceOp* op = nullptr;
  int64_t root = 0;
  at::IntArrayRef dstCounts, srcCounts;  // if the blocks are uneven
};

// What one method of the backend has to do: some calls or messages, and then some copies. It keeps all tensors that
// those use alive.
class Transfer {
 public:
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] at::ArrayRef<at::Tensor> tensors() const { return held_; }
  [[nodiscard]] at::ArrayRef<tutti_message> messages() const { return messages_; }
  [[nodiscard]] bool hasCopies() const { return !copies_.empty(); }

  // Returns plain memory with the tensor's values.
  at::Tensor read(const at::Tensor& tensor) {
    hold(tensor);
    if (isPlain(tensor)) {
      return tensor;
    }
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    return hold(tensor.resolve_conj().resolve_neg().contiguous());
  }

  // Returns plain memory whose values will end up in the tensor.
  at::Tensor write(const at::Tensor& tensor) {
    hold(tensor);
    return isPlain(tensor) ? tensor : copyLater(tensor, hold(at::empty(tensor.sizes(), tensor.options())));
  }

  at::Tensor readAndWrite(const at::Tensor& tensor) {
    auto plain = read(tensor);
    return plain.is_same(tensor) ? plain : copyLater(tensor, plain);
  }

  // Returns src, or a copy if it overlaps dst and the shorter is not this rank's block of the longer.
  at::Tensor apart(const at::Tensor& src, const at::Tensor& dst, int rank) {
    const auto& [part, whole] = src.nbytes() < dst.nbytes() ? std::tie(src, dst) : std::tie(dst, src);
    const auto length = static_cast<intptr_t>(part.nbytes());
    const auto offset = static_cast<const char*>(part.const_data_ptr()) - static_cast<const char*>(whole.const_data_ptr());
    const bool overlaps = -length < offset && std::cmp_less(offset, whole.nbytes());
    return overlaps && offset != rank * length ? hold(src.detach().clone()) : src;
  }

  // On the host a list stays where it is. A GPU's collectives take one piece of memory.
  Buffer readAll(at::TensorList list) {
    if (isOnHost(list)) {
      return blocksOf(list, &Transfer::read);
    }
    std::vector<at::Tensor> flat;
    for (const auto& tensor : list) {
      flat.push_back(read(tensor).detach().view(-1));
    }
    return hold(at::cat(flat));
  }

  Buffer writeAll(at::TensorList list) {
    if (isOnHost(list)) {
      return blocksOf(list, &Transfer::write);
    }
    int64_t length = 0;
    for (const auto& tensor : list) {
      length += hold(tensor).numel();
    }
    const auto flat = hold(at::empty({length}, list[0].options()));
    int64_t start = 0;
    for (const auto& tensor : list) {
      copyLater(tensor, flat.narrow(0, start, tensor.numel()).view(tensor.sizes()));
      start += tensor.numel();
    }
    return flat;
  }

  void add(const Call& call) {
    const auto dtype = call.dst.dtype.value_or(call.src.dtype.value_or(at::kByte));
    checkDtypes(dtype, call.src.dtype.value_or(dtype));
    if (!std::in_range<int>(call.root)) {
      refuse("the root is ", call.root, ", which does not fit 32 bits");
    }
    const auto [type, width] = Element::of(dtype);
    listed_call& added = calls_.emplace_back(listed_call{.dst_blocks = call.dst.blocks, .src_blocks = call.src.blocks});
    added.call = {
        .operation = call.operation,
        .type = type,
        .root = static_cast<int>(call.root),
        .dst = call.dst.data,
        .src = call.src.data,
        .count = static_cast<size_t>(call.count) * width,
        .dst_counts = scaled(call.dstCounts, width),
        .src_counts = scaled(call.srcCounts, width),
    };
    if (call.op != nullptr) {
      setReduction(added.call, *call.op, dtype);
    }
  }

  void addMessage(const at::Tensor& tensor, int peer, int tag, bool isSend) {
    const auto plain = isSend ? read(tensor) : write(tensor);
    const auto [type, width] = Element::of(plain.scalar_type());
    messages_.push_back({plain.data_ptr(), static_cast<size_t>(plain.numel()) * width, type, peer, tag, isSend ? 1 : 0});
  }

  // The message will be from whichever rank sends first.
  void leaveSourceOpen() { anySource_ = true; }

  // Makes the calls or, with pending, starts them. When they are done, copy must follow.
  tutti_status issue(tutti_comm comm, const tutti_place& place, double seconds, tutti_pending* pending) {
    if (anySource_) {
      return tutti_private_recv_any(comm, messages_.data(), pending);
    }
    if (!messages_.empty()) {
      return tutti_exchange(comm, messages_.data(), messages_.size(), &place, pending);
    }
    for (auto& listed : calls_) {
      listed.call.place = place;
    }
    return tutti_private_collectives(comm, calls_.data(), calls_.size(), seconds, pending);
  }

  void copy() const {
    const at::AutoDispatchBelowADInplaceOrView noAutograd;
    for (auto [tensor, values] : copies_) {
      for (int64_t dim = 0; dim < tensor.dim(); dim++) {
        if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) {  // it is expanded
          tensor = tensor.narrow(dim, 0, 1);
          values = values.narrow(dim, 0, 1);
        }
      }
      tensor.copy_(values);
    }
  }

 private:
  static bool isPlain(const at::Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_neg() && !tensor.is_conj(); }

  static void checkDtypes(at::ScalarType one, at::ScalarType other) {
    if (one != other) {
      refuse("the tensors of one call have the dtypes ", nameOf(one), " and ", nameOf(other));
    }
  }

  static bool isOnHost(at::TensorList list) {
    for (const auto& tensor : list) {
      checkDtypes(list[0].scalar_type(), tensor.scalar_type());
    }
    return list[0].is_cpu();
  }

  at::Tensor hold(const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_nested() || !(tensor.is_cpu() || tensor.is_cuda())) {
      refuse("this call takes dense CPU or CUDA tensors, not ", tensor.layout(), " on ", tensor.device());
    }
    const auto device = tensor.is_cpu() ? c10::Device(at::kCPU) : tensor.device();
    if (!held_.empty() && device != device_) {
      refuse("the tensors of one call are on ", device_, " and on ", device);
    }
    device_ = device;
    return held_.emplace_back(tensor);
  }

  at::Tensor copyLater(const at::Tensor& tensor, const at::Tensor& values) { return copies_.emplace_back(tensor, values).second; }

  Buffer blocksOf(at::TensorList list, at::Tensor (Transfer::*plain)(const at::Tensor&)) {
    auto& blocks = blocks_.emplace_front();
    for (const auto& tensor : list) {
      blocks.push_back((this->*plain)(tensor).data_ptr());
    }
    Buffer buffer;
    buffer.dtype = list[0].scalar_type();
    buffer.blocks = blocks.data();
    return buffer;
  }

  const size_t* scaled(at::IntArrayRef counts, size_t width) {
    if (counts.empty()) {
      return nullptr;
    }
    auto& list = counts_.emplace_front();
    for (const auto count : counts) {
      list.push_back(static_cast<size_t>(count) * width);
    }
    return list.data();
  }

  void setReduction(tutti_call& call, const c10d::ReduceOp& op, at::ScalarType dtype) {
    struct Reduction {
      const char* name;
      tutti_op op;
    };
    static constexpr std::array<Reduction, 9> reductions{{
        {"SUM", TUTTI_SUM},
        {"AVG", TUTTI_AVG},
        {"PRODUCT", TUTTI_PROD},
        {"MIN", TUTTI_MIN},
        {"MAX", TUTTI_MAX},
        {"BAND", TUTTI_AND},
        {"BOR", TUTTI_OR},
        {"BXOR", TUTTI_XOR},
        {"PREMUL_SUM", TUTTI_SUM},
    }};
    static_assert(c10d::ReduceOp::AVG == 1 && c10d::ReduceOp::BXOR == 7 && c10d::ReduceOp::PREMUL_SUM == 8);
    if (op.op_ >= reductions.size()) {
      refuse("there is no reduction with the number ", static_cast<int>(op.op_));
    }
    const auto& reduction = reductions.at(op.op_);
    const auto real = c10::toRealValueType(dtype);
    if (!typeOf(real) || (real != dtype && reduction.op != TUTTI_SUM && reduction.op != TUTTI_AVG)) {
      refuse("there is no ", reduction.name, " of ", nameOf(dtype));
    }
    call.op = reduction.op;
    if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
      const auto& factor = factors_.emplace_front(factorOf(op, real));
      call.factor = factor.data_ptr();
      call.factor_on_gpu = factor.is_cuda() ? 1 : 0;
    }
  }

  at::Tensor factorOf(const c10d::ReduceOp& op, at::ScalarType dtype) {
    if (!op.supplement_) {
      refuse("PREMUL_SUM has no factor");
    }
    // Its type information is private to PyTorch.
    const auto given = c10::static_intrusive_pointer_cast<c10d::NCCLPreMulSumSupplement>(op.supplement_);
    auto factor =
        given->tensor_factor.defined() ? given->tensor_factor.detach() : at::scalar_tensor(given->double_factor, at::kDouble);
    if (!c10::isFloatingType(dtype) && std::fmod(factor.item<double>(), 1) != 0) {
      refuse("a PREMUL_SUM of ", nameOf(dtype), " needs a whole factor, not ", factor.item<double>());
    }
    factor = factor.to(factor.is_cpu() ? factor.device() : device_, dtype);
    return factor.device() == device_ ? hold(factor) : factor;
  }

  c10::Device device_{at::kCPU};
  c10::SmallVector<at::Tensor, 4> held_;
  c10::SmallVector<listed_call, 1> calls_;
  c10::SmallVector<tutti_message, 2> messages_;
  bool anySource_ = false;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // to, from

  // What calls_ points to.
  std::forward_list<c10::SmallVector<void*, 8>> blocks_;
  std::forward_list<c10::SmallVector<size_t, 8>> counts_;
  std::forward_list<at::Tensor> factors_;
};

}  // namespace tutti
