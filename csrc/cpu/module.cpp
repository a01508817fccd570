// dstl_ops.backends._cpu: finds the instruction sets that this CPU has, and calls their kernels.
#include <pybind11/numpy.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "common/arguments.h"
#include "cpu/entry_points.h"
#include "cpu/torch_threads.h"

#if defined(__x86_64__)
#include "cpu/instruction_sets.h"
#endif

namespace py = pybind11;

namespace dstl {
namespace {

TorchThreads torch_threads;

class Python final : public Caller {
 public:
  void run(int threads, ThreadWork work, void* context) override {
    torch_threads.run(threads, work, context);
  }

  // Lets Python run its signal handlers now and then, so that Ctrl-C stops a long call.
  // Only the calling thread can do that, and the others learn of it through a flag.
  void poll() override {
    if (std::this_thread::get_id() == caller_ && !is_interrupted_ && Clock::now() >= due_) {
      const py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) {
        error_ = std::make_exception_ptr(py::error_already_set());
        is_interrupted_ = true;
      }
      due_ = Clock::now() + kInterval;
    }
    if (is_interrupted_) std::rethrow_exception(error_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};
  Clock::time_point due_ = Clock::now() + kInterval;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::exception_ptr error_;
  std::atomic<bool> is_interrupted_ = false;
};

// Calls kernel(arguments..., team) without the GIL.
template <class Kernel, class... Arguments>
auto call(Kernel* kernel, int threads, const Arguments&... arguments) {
  const py::gil_scoped_release release;
  Python caller;
  return kernel(arguments..., {torch_threads.exist() ? threads : 1, &caller});
}

template <class T>
using Array = py::array_t<T, py::array::c_style>;

void add_kernels(py::module_& module, const char* isa, EntryPoints entry, bool has_half_products) {
  py::module_ kernels = module.def_submodule(isa);
  kernels.attr("has_half_products") = has_half_products;
  kernels.def("discrepancy", [=](const ProblemTuple& problem, const PlanTuple& plan,
                                 const BatchTuple& batch, int threads) {
    return call(entry.discrepancy, threads, to_loss_args(problem, plan, batch));
  });
  kernels.def("sum_blocks", [=](const ProblemTuple& problem, const PlanTuple& plan,
                                const BatchTuple& batch, const BinsTuple& tuple, int threads) {
    LossArgs args = to_loss_args(problem, plan, batch);
    const Bins bins = to_bins(args, tuple);
    call(entry.sum_blocks, threads, args, bins);
  });
  kernels.def("median", [=](const ProblemTuple& problem, const PlanTuple& plan,
                            const BatchTuple& batch, Index block_rows, int threads) {
    return call(entry.median, threads, to_loss_args(problem, plan, batch), block_rows);
  });
  kernels.def("inspect_samples", [=](const BatchTuple& batch, int threads) {
    call(entry.inspect_samples, threads, to_batch(batch));
  });
  kernels.def("sum_labellings",
              [=](Array<std::uint32_t> keys, Array<bool> is_source, Array<double> sums,
                  double centre, Array<double> linear, int threads) {
                Array<double> forms({sums.shape(0) + linear.shape(0), keys.shape(0)});
                call(entry.sum_labellings, threads,
                     LabellingArgs{keys.shape(0), keys.shape(1), is_source.shape(0), sums.shape(0),
                                   linear.shape(0), keys.data(), is_source.data(), sums.data(),
                                   linear.data(), centre, forms.mutable_data()});
                return forms;
              });
  kernels.def("step", [=](const StepTuple& tuple, int threads) {
    call(entry.step, threads, to_step_args(tuple));
  });
  kernels.def("layer", [=](const ConvLstmTuple& tuple, int threads) {
    return call(entry.layer, threads, to_convlstm_args(tuple));
  });
  module.attr("kernels")[isa] = kernels;
}

}  // namespace
}  // namespace dstl

PYBIND11_MODULE(_cpu, module) {
  using namespace dstl;
  module.def("use_threads", [](Address parallel_for, Address parallel, Address id, Address count) {
    const auto set = [](auto*& function, Address address) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(address);
    };
    set(torch_threads.parallel_for, parallel_for), set(torch_threads.gomp_parallel, parallel);
    set(torch_threads.omp_get_thread_num, id), set(torch_threads.omp_get_num_threads, count);
    return torch_threads.exist();
  });
  module.attr("kernels") = py::dict();  // by instruction set, the widest first
#if defined(__x86_64__)
  const InstructionSets has = InstructionSets::find();
  if (has.avx512) add_kernels(module, "avx512", avx512::kEntryPoints, has.avx512_vnni);
  if (has.avx2) add_kernels(module, "avx2", avx2::kEntryPoints, true);
  add_kernels(module, "baseline", baseline::kEntryPoints, true);
#else
  add_kernels(module, "baseline", baseline::kEntryPoints, false);
#endif
}
