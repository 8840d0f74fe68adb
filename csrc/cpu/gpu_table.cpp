#include "cpu/gpu_table.h"

#include <algorithm>

namespace ckpt {

GpuTable::GpuTable(const Table& table, const Stores& stores, const FittedSpline* curve,
                   std::optional<Kernel> survey)
    : table_(table), curve_(curve), survey_(survey), tasks_(kKernelCount) {
  int64_t inputs = 0, tasks = 0, factors = 0, products = 0;
  for (int64_t first = 0, last; first < table.size; first = last) {
    for (last = first; last < table.size; ++last) {
      const Job& job = table.jobs[last];
      if (!advance_together(table.jobs[first], job)) break;
      if (survey && job.count > kStatisticsBlock) {
        throw std::invalid_argument("a job is too long for this survey");
      }
      if (is_on_curve(job) && size_t(job.inputs) != curve->at.size()) {
        throw std::invalid_argument("a job on the curve needs an input for each anchor");
      }
      inputs += job.inputs;
      for (int k = 0; k < job.inputs; ++k)
        products += bool(stores.multiplied(table.inputs[job.first_input + k]));
      for (int k = 0; table.masks && k < job.inputs; ++k) {
        const Span read =
            factors_read(table.masks[job.first_input + k], job.start, job.start + job.count);
        factors += read.end - read.begin;
      }
    }
    add_tasks(first, last, stores);
  }
  for (const auto& own : tasks_) tasks += own.size();
  if (tasks > INT32_MAX) throw std::length_error("too many blocks for one launch");

  size_ = 0;
  const auto reserve = [this](int64_t bytes) {
    const int64_t offset = size_;
    size_ += (bytes + 255) / 256 * 256;
    return offset;
  };
  const int anchors = curve ? int(curve->at.size()) : 0;
  reserve(table.size * sizeof(GpuJob));
  terms_ = reserve(inputs * sizeof(Term));
  inputs_ = reserve(inputs * sizeof(Tensor));
  weights_ = reserve((anchors + inputs) * sizeof(double));  // the curve's, then each job's own
  masks_ = reserve(table.masks ? inputs * sizeof(Mask) : 0);
  factors_ = reserve(factors * sizeof(double));
  products_ = reserve(products * sizeof(Product));
  spline_ = reserve(curve ? spline_size(anchors, curve->order) * sizeof(double) : 0);
  first_task_ = reserve(tasks * sizeof(BlockTask));
  faults_ = reserve((table.size + 1) * sizeof(Fault));
}

// None, unless the job reads a product.
Tiles GpuTable::tiles_of(const Job& job, const Stores& stores) const {
  Tiles tiles;
  for_each_read(job.op, table_.weights + job.first_weight, job.inputs, [&](int k) {
    const Operand& input = table_.inputs[job.first_input + k];
    const Extent* product = stores.multiplied(input);
    if (!product) return;
    if (job.op != kSum || survey_ || curve_ || input.dtype != product->dtype) {
      throw std::invalid_argument("a GPU takes products only in plain sums");
    }
    if (!tiles.columns) tiles.columns = product->columns, tiles.regular = tiles.columns % 4 == 0;
    tiles.regular &= product->columns == tiles.columns &&
                     input.offset % (tiles.columns * item_size(input.dtype)) == 0;
  });
  if (!tiles.columns || job.count == 0) return tiles;
  tiles.first_row = job.start / tiles.columns;
  tiles.across = (tiles.columns + kTileSide - 1) / kTileSide;
  const int64_t last_row = (job.start + job.count - 1) / tiles.columns;
  tiles.count = ((last_row - tiles.first_row) / kTileSide + 1) * tiles.across;
  return tiles;
}

// The leanest kernel that can do the job, wherever t may be.
Kernel GpuTable::kernel_for(const Job& job) const {
  const Form form = form_of(table_, job);
  if (survey_ == Kernel::weigh && form != Form::kThinned) return Kernel::weigh_any;
  if (survey_) return *survey_;
  if (is_exact(job.op)) return Kernel::copy_bytes;
  int read = 0;
  uint32_t dtypes = 0;
  for (int k = 0; k < job.inputs; ++k) {
    if (!is_on_curve(job) && table_.weights[job.first_weight + k] == 0) continue;
    ++read, dtypes |= 1u << table_.inputs[job.first_input + k].dtype;
  }
  if (is_on_curve(job) && curve_->order < 2) read = curve_->order + 1;
  if (job.out.dtype == kF64 || dtypes & 1u << kF64) return Kernel::sum_wide;
  if (form != Form::kWeighted)
    return form == Form::kThinned ? Kernel::sum_sparse : Kernel::sum_masked;
  if (read > kFewInputs || __builtin_popcount(dtypes) != 1) return Kernel::sum_any;
  return Kernel(int(Kernel::sum_f32) + __builtin_ctz(dtypes) - kF32);
}

// Blocks that read the same inputs run side by side, and share them in the L2 cache.
void GpuTable::add_tasks(int64_t first, int64_t last, const Stores& stores) {
  const int64_t elements = survey_ ? kStatisticsBlock : kBlockElements;
  const int64_t runs = (table_.jobs[first].count + elements - 1) / elements;
  std::vector<std::pair<std::vector<BlockTask>*, int64_t>> lists;  // with their numbers of chunks
  int64_t most = 0;
  for (int64_t j = first; j < last; ++j) {
    const Tiles tiles = tiles_of(table_.jobs[j], stores);
    const Kernel kernel = tiles.count ? Kernel::sum_products : kernel_for(table_.jobs[j]);
    lists.emplace_back(&tasks_.at(int(kernel)), tiles.count ? tiles.count : runs);
    most = std::max(most, lists.back().second);
  }
  for (int64_t chunk = 0; chunk < most; ++chunk) {
    for (int64_t j = first; j < last; ++j) {
      const auto [list, chunks] = lists[j - first];
      if (chunk < chunks) list->push_back({int32_t(j), int32_t(chunk)});
    }
  }
}

void GpuTable::write_jobs(char* buffer, uint64_t address, const Stores& stores) const {
  double* weights = reinterpret_cast<double*>(buffer + weights_) + (curve_ ? curve_->at.size() : 0);
  Term* terms = reinterpret_cast<Term*>(buffer + terms_);
  Tensor* inputs = reinterpret_cast<Tensor*>(buffer + inputs_);
  Mask* masks = reinterpret_cast<Mask*>(buffer + masks_);
  double* factors = reinterpret_cast<double*>(buffer + factors_);
  Product* products = reinterpret_cast<Product*>(buffer + products_);
  const auto move_to_device = [&](auto*& pointer) {
    using Pointer = std::remove_reference_t<decltype(pointer)>;
    if (pointer) pointer = Pointer(uintptr_t(pointer) - uintptr_t(buffer) + address);
  };
  for (int64_t j = 0; j < table_.size; ++j) {
    const Job& job = table_.jobs[j];
    check_job(job, table_, stores);
    GpuJob gpu{mix_of(table_, job),   job.start,        job.count, weights, terms,
               tiles_of(job, stores), is_on_curve(job), false,     false,   0};
    Mix& mix = gpu.mix;
    if (!survey_ && job.out.store < 0) throw std::invalid_argument("a job has no output");
    mix.out = survey_ ? nullptr : stores.address(job.out);
    std::fill_n(inputs, job.inputs, Tensor{nullptr, kBytes});
    const auto resolve = [&](int k) {
      const Operand& input = table_.inputs[job.first_input + k];
      stores.check(input, job.start, job.count);
      inputs[k] = {stores.address(input), input.dtype};
      if (const Extent* product = stores.multiplied(input)) {
        *products = product_of(*product, input.offset);
        inputs[k].data = reinterpret_cast<const char*>(products++), inputs[k].is_product = true;
        move_to_device(inputs[k].data);
      }
    };
    for (int k = 0; gpu.on_curve && k < job.inputs; ++k) resolve(k);
    for_each_read(job.op, mix.weights, job.inputs, resolve);
    std::copy_n(mix.weights, job.inputs, weights);
    if (mix.masks) {
      std::copy_n(mix.masks, job.inputs, masks), mix.masks = masks;
      for (int k = 0; k < job.inputs; ++k, ++masks) {
        if (!masks->factors) continue;
        const Span read = factors_read(*masks, job.start, job.start + job.count);
        const double* const all = at_address<const double>(masks->factors);
        masks->factors = uintptr_t(factors) - uintptr_t(buffer) + address - 8 * read.begin;
        factors = std::copy(all + read.begin, all + read.end, factors);
      }
    }
    mix.inputs = inputs, mix.weights = weights;
    plan(gpu);
    move_to_device(mix.inputs), move_to_device(mix.weights), move_to_device(mix.masks);
    move_to_device(gpu.own_weights), move_to_device(gpu.terms);
    reinterpret_cast<GpuJob*>(buffer)[j] = gpu;
    terms += job.inputs, inputs += job.inputs, weights += job.inputs;
  }
}

std::vector<Launch> GpuTable::write(char* buffer, uint64_t address, const Stores& stores) const {
  write_jobs(buffer, address, stores);
  std::fill_n(reinterpret_cast<Fault*>(buffer + faults_), table_.size + 1, kNoFault);
  Launch common{};
  common.jobs = address, common.job_count = table_.size, common.faults = address + faults_;
  std::vector<Launch> launches;
  if (curve_) {
    double* numbers = reinterpret_cast<double*>(buffer + spline_);
    for (const auto* part : {&curve_->at, &curve_->knots, &curve_->inverse}) {
      numbers = std::copy(part->begin(), part->end(), numbers);
    }
    Launch& launch = launches.emplace_back(common);
    launch.kernel = int(Kernel::follow_curve), launch.blocks = table_.size / kBlockThreads + 1;
    launch.spline = address + spline_, launch.weights = address + weights_;
    launch.anchors = int(curve_->at.size()), launch.order = curve_->order;
  }
  int64_t offset = first_task_;
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    const std::vector<BlockTask>& tasks = tasks_[kernel];
    if (tasks.empty()) continue;
    std::copy(tasks.begin(), tasks.end(), reinterpret_cast<BlockTask*>(buffer + offset));
    Launch& launch = launches.emplace_back(common);
    launch.kernel = kernel, launch.blocks = tasks.size(), launch.tasks = address + offset;
    offset += tasks.size() * sizeof(BlockTask);
    if (survey_ != Kernel::gram) continue;
    launch.width = table_.jobs[0].inputs;
    launch.blocks = (table_.size * pair_count(launch.width) + kBlockWarps - 1) / kBlockWarps;
  }
  return launches;
}

}  // namespace ckpt
