// How a call has ended, and how a failure becomes one of tutti's Python exceptions.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/StringUtil.h>

#include <atomic>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tutti.h"

namespace tutti {

// Calls an operator that the Python package has defined. PyTorch then takes the interpreter lock, and carries a
// Python exception to whoever called from Python, so this library needs nothing of Python's own interface.
inline void callPython(const char* name, torch::jit::Stack arguments) {
  const c10::impl::ExcludeDispatchKeyGuard noModes(c10::python_ks);
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(&arguments);
}

struct Outcome {
  tutti_status status = TUTTI_OK;
  std::string message;
  int rank = -1;

  // That of this thread's latest call of libtutti.
  static Outcome of(tutti_status status) {
    if (status == TUTTI_OK || status == TUTTI_PENDING) {
      return {.status = status};
    }
    std::string message = tutti_error();
    constexpr std::string_view inGo = "call Shrink";
    if (const auto at = message.rfind(inGo); at != std::string::npos) {
      message.replace(at, inGo.size(), "call torch.distributed.shrink_group");
    }
    return {.status = status, .message = std::move(message), .rank = tutti_error_rank()};
  }

  static Outcome of(const std::exception& error) {
    return {.status = TUTTI_FAILED, .message = c10::str("tutti: ", error.what())};
  }

  // Whether the call itself is over, as opposed to a wait for it.
  [[nodiscard]] bool isFinal() const { return status != TUTTI_PENDING && status != TUTTI_INTERRUPTED; }

  // For a future, which may outlive the interpreter.
  [[nodiscard]] std::exception_ptr plainException() const {
    return status == TUTTI_OK ? nullptr : std::make_exception_ptr(std::runtime_error(message));
  }

  // How many failures of a communicator have been raised.
  static std::atomic<uint64_t>& raised() {
    static std::atomic<uint64_t> count;
    return count;
  }

  [[noreturn]] void raise() const {
    raised() += status == TUTTI_REFUSED ? 0 : 1;
    callPython("tutti::fail", {static_cast<int64_t>(status), message, rank});
    throw std::runtime_error(message);
  }

  void check() const {
    if (status != TUTTI_OK) {
      raise();
    }
  }
};

inline void check(tutti_status status) { Outcome::of(status).check(); }

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  Outcome{.status = TUTTI_REFUSED, .message = c10::str("tutti: ", parts...)}.raise();
}

}  // namespace tutti
