package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/fault"
	"github.com/tutti/tutti/internal/gpu/coll"
	"github.com/tutti/tutti/internal/gpu/ipc"
	"github.com/tutti/tutti/internal/gpu/mem"
	"github.com/tutti/tutti/internal/gpu/net"
	"github.com/tutti/tutti/internal/gpu/stream"
)

// A team is ranks of one host that can all use each other's GPU memory.
type team struct {
	coll.Layout
	processes    []ipc.Process // of the local ranks
	session      *Session
	sameContext  bool // all are in this process and on this GPU
	severalGPUs  bool
	pages        *mem.Pages
	controlBlock *controlBlock
	peers        *peerBuffers // if each local rank has a GPU of its own
	serverGroup  *serverGroup // on a server, where the control block is not shared

	// Only where there are several teams, and some have more than one rank.
	rail       *comm.Comm // the local ranks of this one's place in all teams, if all have one
	rails      int        // the size of the smallest team
	teamOf     []int      // for each rank, the number of its team, which is a rank of each rail
	contiguous bool       // each team's ranks are consecutive

	passes uint64
	missed bool            // this local rank was no worker in the last pass
	staged [2]coll.RankSet // the local ranks whose dst, and whose src, is a staging buffer
	flags  stream.FlagsRef // of a captured pass
}

// A peerInfo is what a rank tells those with which it may share GPU memory.
type peerInfo struct {
	stream.Address
	controlBlock mem.PagesName
}

// joinTeam forms the teams, by trying what can be mapped. All ranks call it, in their first collective.
func (s *Session) joinTeam(ctx context.Context) (*team, error) {
	s.mu.Lock()
	t := s.team
	s.mu.Unlock()
	if t != nil {
		return t, nil
	}
	own, err := mem.CreatePages(mem.SizeOf[controlBlock](), false)
	if err != nil {
		return nil, err
	}
	t = &team{session: s, pages: own}
	if err := t.form(ctx); err != nil {
		t.closeRail()
		return nil, errors.Join(err, t.close())
	}
	s.mu.Lock()
	s.team = t
	s.mu.Unlock()
	return t, nil
}

// pairEarly pairs with the ranks of this host while all are at hand, so that no message has to wait for its peer.
func (s *Session) pairEarly(ctx context.Context) error {
	var near []int
	for rank := range s.Comm.Size() {
		if s.Near(rank) {
			near = append(near, rank)
		}
	}
	if len(near) > coll.MaxLocalRanks { // the pairs would be too many
		return nil
	}
	return s.connect(ctx, near)
}

func (t *team) form(ctx context.Context) error {
	s := t.session
	peerInfos, err := net.AllGather(ctx, s.Control, s.peerInfo(t.pages))
	if err != nil {
		return err
	}
	for rank, o := range peerInfos {
		if s.NoteSharing(&o.Identity); s.Near(rank) {
			s.Device.Imports.Hold(o.Identity.Process)
			defer s.Device.Imports.Drop(o.Identity.Process)
		}
	}
	if err := s.pairEarly(ctx); err != nil {
		return err
	}
	candidates := s.candidates(peerInfos)
	reaches, err := net.AllGather(ctx, s.Control, s.tryReach(peerInfos, candidates[s.Comm.Rank()]))
	if err != nil {
		return err
	}
	teamOf := divide(candidates, reaches)
	if err := t.enlist(peerInfos, teamOf); err != nil {
		return err
	}
	if s.Device.Server != nil {
		if err := t.joinServerGroup(peerInfos); err != nil {
			return err
		}
	} else if t.Me != 0 {
		leader, err := mem.OpenPages(peerInfos[t.LocalRanks[0].Rank].controlBlock)
		if err != nil {
			return err
		}
		t.pages, leader = leader, t.pages
		if err := leader.Close(); err != nil {
			return err
		}
	}
	t.controlBlock = mem.Overlay[controlBlock](t.pages)
	if err := t.pages.Pin(s.Device.Driver, mem.SizeOf[controlBlockFlags]()); err != nil {
		return err
	}
	if err := t.sharePeerBuffers(ctx); err != nil {
		return err
	}
	sizes := make([]int, slices.Max(teamOf)+1)
	for _, team := range teamOf {
		sizes[team]++
	}
	if len(sizes) > 1 && len(sizes) < len(teamOf) {
		t.teamOf, t.contiguous, t.rails = teamOf, slices.IsSorted(teamOf), slices.Min(sizes)
		t.rail, err = s.relay.Data.Split(ctx, min(t.Me, t.rails), teamOf[s.Comm.Rank()])
	}
	t.logPath(len(sizes))
	return err
}

func (t *team) logPath(teams int) {
	if t.Me != 0 {
		return
	}
	var ranks []int
	for _, m := range t.LocalRanks {
		ranks = append(ranks, m.Rank)
	}
	text := fmt.Sprintf("tutti: the GPU team of %s works in the memory of %d GPUs", fault.NameRanks(ranks), t.FirstOnGPUs().Size())
	if !t.severalGPUs {
		text = fmt.Sprintf("tutti: the GPU team of %s works in the memory of one GPU", fault.NameRanks(ranks))
	}
	if t.peers != nil {
		text += ", through buffers that are mapped once"
	} else if t.severalGPUs {
		text += ", some of which serve other ranks too"
	}
	if teams > 1 {
		text += fmt.Sprintf("; it is one of %d, which relay through the host's memory", teams)
	}
	t.session.Comm.Config().Log.Info(text)
}

// candidates returns, for each rank, the ranks with which it may form a team, itself included: those of its GPU's
// host, or else those of its GPU, unless these too are too many.
func (s *Session) candidates(peerInfos []peerInfo) [][]int {
	type place struct {
		node        int
		worker, gpu [16]byte
	}
	placesOf := func(rank int) [2]place {
		host := place{node: -1, worker: peerInfos[rank].Identity.Worker}
		if m := s.Comm.Member(rank); !m.RemoteGPU {
			host.node = m.Node
		}
		return [2]place{host, {host.node, host.worker, peerInfos[rank].Identity.GPU}}
	}
	ranksAt := [2]map[place][]int{{}, {}}
	for rank := range peerInfos {
		for i, p := range placesOf(rank) {
			ranksAt[i][p] = append(ranksAt[i][p], rank)
		}
	}
	all := make([][]int, len(peerInfos))
	for rank := range all {
		places := placesOf(rank)
		if all[rank] = ranksAt[0][places[0]]; len(all[rank]) > coll.MaxLocalRanks {
			all[rank] = ranksAt[1][places[1]]
		}
		if len(all[rank]) > coll.MaxLocalRanks {
			all[rank] = []int{rank}
		}
	}
	return all
}

// tryReach returns the candidates whose GPU memory this rank can use.
func (s *Session) tryReach(peerInfos []peerInfo, candidates []int) (reached coll.RankSet) {
	for i, rank := range candidates {
		o, able := &peerInfos[rank], s.pairWith(rank) != nil
		if s.Device.Server != nil {
			able = s.sharesServer(o)
		} else if !able && o.Identity.GPU == s.Device.Identity.GPU { // which needs no pair to prove it
			g, err := s.reach(o)
			able = err == nil && g.Close() == nil
		}
		if able {
			reached |= 1 << i
		}
	}
	return reached
}

// divide returns each rank's team: the first whose local ranks it all reaches, and is reached by. Teams are numbered in
// the order of their leaders.
func divide(candidates [][]int, reaches []coll.RankSet) []int {
	var teams []coll.RankSet // among their candidates
	teamOf := make([]int, len(candidates))
	for rank, among := range candidates {
		me := slices.Index(among, rank)
		var mutual coll.RankSet
		for i, other := range among[:me] {
			if reaches[rank].Has(i) && reaches[other].Has(me) {
				mutual |= 1 << i
			}
		}
		if i := slices.IndexFunc(among[:me], func(other int) bool { return teams[teamOf[other]]&^mutual == 0 }); i >= 0 {
			teamOf[rank] = teamOf[among[i]]
		} else {
			teamOf[rank], teams = len(teams), append(teams, 0)
		}
		teams[teamOf[rank]] |= 1 << me
	}
	return teamOf
}

// enlist fills in the local ranks.
func (t *team) enlist(peerInfos []peerInfo, teamOf []int) (err error) {
	d, me := t.session.Device, t.session.Comm.Rank()
	t.sameContext = true
	var gpus [][16]byte
	for rank, o := range peerInfos {
		if teamOf[rank] != teamOf[me] {
			continue
		}
		if rank == me {
			t.Me = len(t.LocalRanks)
		}
		d.Imports.Hold(o.Identity.Process)
		gpus = append(gpus, o.Identity.GPU)
		t.LocalRanks = append(t.LocalRanks, coll.LocalRank{Rank: rank, GPU: slices.Index(gpus, o.Identity.GPU)})
		t.processes = append(t.processes, o.Identity.Process)
		t.severalGPUs = t.severalGPUs || o.Identity.GPU != d.Identity.GPU
		t.sameContext = t.sameContext && o.Identity.SameContext(&d.Identity)
		if d.Server == nil && rank != me && t.session.pairWith(rank) == nil && err == nil {
			var g stream.FailureFlags
			if g, err = t.session.OpenFailureFlags(&o.Address); err == nil {
				err = t.session.KeepFailureFlags(g)
			}
		}
	}
	return err
}

func (t *team) close() error {
	err := t.pages.Close()
	if t.peers != nil {
		err = errors.Join(err, t.peers.close())
	}
	for _, p := range t.processes {
		err = errors.Join(err, t.session.Device.Imports.Drop(p))
	}
	return err
}

func (t *team) closeRail() {
	if t.rail != nil {
		_ = t.rail.Close() // its failure is the parent's, whose Close reports it
	}
}
