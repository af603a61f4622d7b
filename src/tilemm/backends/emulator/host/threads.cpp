// Barriers, warp-wide instructions, and the register pool.
#include "state.h"

namespace tilemm::emu {

static void end_round_if_complete(Meeting& meeting, u32 expected) {
  if (meeting.arrived && meeting.arrived == expected) meeting = {0, meeting.round + 1};
}

static void meet(Meeting& meeting, u32 expected, Site site) {
  const u32 round = meeting.round;
  ++meeting.arrived;
  end_round_if_complete(meeting, expected);
  sleep_while(meeting.round, round, site);
}

void sync_block(Site site) { meet(me().home->meeting, me().home->live, site); }
void sync_first_threads(u32 count, Site site) { meet(me().home->of_first_threads, count, site); }
void sync_warpgroup(u32 group, Site site) { meet(me().home->of_warpgroups[group], 4 * kWarpSize, site); }
void sync_cluster(Site site) { meet(cluster.meeting, cluster.live, site); }

// Block and cluster barriers do not wait for threads that have exited.
void leave_meetings() {
  end_round_if_complete(me().home->meeting, --me().home->live);
  end_round_if_complete(cluster.meeting, --cluster.live);
}

// Every lane offers its operands. The last to arrive does the instruction for all, given each lane's offer.
template <class Offer, class Action>
static void as_warp(Offer& offer, Site site, Action action) {
  Warp& warp = me().home->warps[me().thread / kWarpSize];
  if (warp.meeting.arrived && warp.site.line != site.line)
    fault(site, "its warp has diverged: another lane is at %s:%d", warp.site.file, warp.site.line);
  warp.site = site;
  warp.offered[me().thread % kWarpSize] = &offer;
  if (warp.meeting.arrived == kWarpSize - 1)
    action([&](int lane) -> Offer& { return *static_cast<Offer*>(warp.offered[lane]); });
  meet(warp.meeting, kWarpSize, site);
}

u32 shuffle(u32 value, u32 from_lane, Site site) {
  struct { u32 value, from_lane, result; } offer{value, from_lane, 0};
  as_warp(offer, site, [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) of(lane).result = of(of(lane).from_lane % kWarpSize).value;
  });
  return offer.result;
}

u32 ballot(bool vote, Site site) {
  struct { u32 vote, result; } offer{vote, 0};
  as_warp(offer, site, [](auto of) {
    u32 votes = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) votes |= of(lane).vote << lane;
    for (int lane = 0; lane < kWarpSize; ++lane) of(lane).result = votes;
  });
  return offer.result;
}

// The compiler does not check that the roles' registers add up, and on the hardware a deficit hangs.
void set_registers(int count, Site site) {
  const int at_launch = std::min(255u, 65536 / running.threads) / 8 * 8;
  u32& spare = me().home->spare_registers;
  while (count - at_launch > int(spare)) sleep_while(spare, spare, site);
  spare += at_launch - count;
}

}  // namespace tilemm::emu
