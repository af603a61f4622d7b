// Runs a launch: makes a fibre for each thread of a cluster, and takes turns among them.
#include "state.h"

namespace tilemm::emu {

Launch running;
Identity* self;
Cluster cluster;

namespace {

constexpr size_t kStackBytes = 256 << 10;
jmp_buf scheduler, abandon;
std::string message;

std::string who(const Thread& thread) {
  return "thread " + std::to_string(thread.thread) + " of block " + std::to_string(thread.block);
}
std::string where(Site site) { return std::string(site.file) + ":" + std::to_string(site.line); }

// swapcontext makes a system call each time, so it only starts a fibre. After that they change by _longjmp.
void switch_to_scheduler() {
  if (!_setjmp(me().resume)) _longjmp(scheduler, 1);
}

void run_thread() {
  running.body(running.params);
  const Site end{"the end of the kernel", 0};
  if (!me().queues[int(Queue::tma_stores)].idle()) fault(end, "it exits while a TMA store still reads shared memory");
  if (!me().queues[int(Queue::wgmma)].idle()) fault(end, "it exits with a wgmma pending");
  me().done = true;
  leave_meetings();
  if (!me().home->live && me().home->loads_in_flight) fault(end, "its block exits with TMA loads in flight");
}

// One fibre serves the same thread of every cluster in turn.
void fibre() {
  for (;;) {
    switch_to_scheduler();
    run_thread();
  }
}

void start_fibre(Thread& thread, u8* stack) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, fibre, 0);
  self = &thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(Thread& thread) {
  self = &thread;
  if (!_setjmp(scheduler)) _longjmp(thread.resume, 1);
}

void reset_cluster(u32 first_block, u8* shared, size_t shared_pitch) {
  cluster.live = cluster.threads.size();
  cluster.meeting = {};
  cluster.blocks.assign(running.cluster, {});
  for (u32 rank = 0; rank < running.cluster; ++rank) {
    Block& block = cluster.blocks[rank];
    block.shared = shared + rank * shared_pitch;
    block.live = running.threads;
    block.warps.resize(ceil_div(running.threads, kWarpSize));
    block.writers.resize(ceil_div(running.shared_bytes, sizeof(Vector128)));
    memset(block.shared, kPoison, running.shared_bytes);
    for (u32 index = 0; index < running.threads; ++index) {
      Thread& thread = cluster.threads[rank * running.threads + index];
      static_cast<Identity&>(thread) = {index, first_block + rank, block.shared, false};
      thread.home = &block;
      thread.done = thread.wgmma_fenced = false;
      thread.watched = nullptr;
      thread.awaited = nullptr;
      thread.fences = 0;
      for (Groups& queue : thread.queues) queue.open.clear(), queue.committed.clear();
    }
  }
}

void describe_deadlock() {
  message = "deadlock.";
  std::map<std::string, std::pair<const Thread*, int>> places;
  for (const Thread& thread : cluster.threads)
    if (!thread.done) ++places.try_emplace(where(thread.site), &thread, 0).first->second.second;
  for (auto& [place, waiting] : places) {
    message += "\n  " + place + ": " + std::to_string(waiting.second) + " waiting, such as " + who(*waiting.first);
    if (const BarrierState* bar = waiting.first->awaited)
      message += ", on a barrier that lacks " + std::to_string(bar->pending) + " arrivals and " +
                 std::to_string(bar->bytes) + " bytes";
  }
}

bool run_cluster() {
  while (cluster.live) {
    bool progressed = false;
    for (Thread& thread : cluster.threads) {
      if (thread.done || (thread.watched && *thread.watched == thread.seen)) continue;
      resume(thread);
      progressed = true;
    }
    if (progressed) continue;
    if (cluster.loads.empty()) return describe_deadlock(), false;
    cluster.loads.front()();
    cluster.loads.pop_front();
  }
  return true;
}

}  // namespace

void fault(Site site, const char* format, ...) {
  char text[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  message = (site.line ? where(site) : site.file) + ", " + who(me()) + ": " + text;
  _longjmp(abandon, 1);
}

// If `watched` differs already, this only lets the other threads take a turn.
void sleep_while(const u32& watched, u32 seen, Site site) {
  me().watched = &watched;
  me().seen = seen;
  me().site = site;
  switch_to_scheduler();
  me().watched = nullptr;
}

const char* launch(const Launch& what) {
  if (what.cluster > 8 || what.blocks % what.cluster) return "the grid is not a whole number of clusters of at most 8";
  running = what;
  message.clear();
  const size_t threads = what.cluster * what.threads, shared_pitch = ceil_div(what.shared_bytes + 1, 1024) * 1024;
  const size_t size = threads * kStackBytes + what.cluster * shared_pitch;
  u8* const memory = static_cast<u8*>(aligned_alloc(1024, size));
  if (!memory) return "there is no memory for its threads' stacks";
  cluster.threads.resize(threads);
  if (!_setjmp(abandon)) {
    for (size_t i = 0; i < threads; ++i) start_fibre(cluster.threads[i], memory + i * kStackBytes);
    for (u32 block = 0; block < what.blocks; block += what.cluster) {
      reset_cluster(block, memory + threads * kStackBytes, shared_pitch);
      if (!run_cluster()) break;
    }
  }
  cluster = {};
  free(memory);
  return message.empty() ? nullptr : message.c_str();
}

}  // namespace tilemm::emu
