package gpu

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/fault"
)

// A team is ranks of one host that can all use each other's GPU memory.
type team struct {
	layout
	processes   []process // of the mates
	session     *session
	sameContext bool // all are in this process and on this GPU
	severalGPUs bool
	pages       *pages
	board       *board
	peers       *peerBuffers // if each mate has a GPU of its own
	party       *party       // on a server, where the board is not shared

	// Only where there are several teams, and some have more than one rank.
	rail       *comm.Comm // the mates of this one's place in all teams, if all have one
	rails      int        // the size of the smallest team
	teamOf     []int      // for each rank, the number of its team, which is a rank of each rail
	contiguous bool       // each team's ranks are consecutive

	passes uint64
	missed bool     // this mate was no worker in the last pass
	staged [2]crew  // the mates whose dst, and whose src, is a staging buffer
	flags  flagsRef // of a captured pass
}

// An offer is what a rank tells those with which it may share GPU memory.
type offer struct {
	card  card
	board pagesName
	key   uint64 // of its gate
	hold  pagesName
}

// joinTeam forms the teams, by trying what can be mapped. All ranks call it, in their first collective.
func (s *session) joinTeam(ctx context.Context) (*team, error) {
	s.mu.Lock()
	t := s.team
	s.mu.Unlock()
	if t != nil {
		return t, nil
	}
	own, err := createPages(sizeOf[board](), false)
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
func (s *session) pairEarly(ctx context.Context) error {
	var near []int
	for rank := range s.comm.Size() {
		if s.near(rank) {
			near = append(near, rank)
		}
	}
	if len(near) > maxMates { // the pairs would be too many
		return nil
	}
	return s.connect(ctx, near)
}

func (t *team) form(ctx context.Context) error {
	s := t.session
	offers, err := allGather(ctx, s.control, s.offer(t.pages))
	if err != nil {
		return err
	}
	for rank, o := range offers {
		if s.noteSharing(&o.card); s.near(rank) {
			s.device.imports.hold(o.card.process)
			defer s.device.imports.drop(o.card.process)
		}
	}
	if err := s.pairEarly(ctx); err != nil {
		return err
	}
	candidates := s.candidates(offers)
	reaches, err := allGather(ctx, s.control, s.tryReach(offers, candidates[s.comm.Rank()]))
	if err != nil {
		return err
	}
	teamOf := divide(candidates, reaches)
	if err := t.enlist(offers, teamOf); err != nil {
		return err
	}
	if s.device.server != nil {
		if err := t.joinParty(offers); err != nil {
			return err
		}
	} else if t.me != 0 {
		leader, err := openPages(offers[t.mates[0].rank].board)
		if err != nil {
			return err
		}
		t.pages, leader = leader, t.pages
		if err := leader.Close(); err != nil {
			return err
		}
	}
	t.board = overlay[board](t.pages)
	if err := t.pages.pin(s.device.driver, sizeOf[boardFlags]()); err != nil {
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
		t.rail, err = s.data.Split(ctx, min(t.me, t.rails), teamOf[s.comm.Rank()])
	}
	t.logPath(len(sizes))
	return err
}

func (t *team) logPath(teams int) {
	if t.me != 0 {
		return
	}
	var ranks []int
	for _, m := range t.mates {
		ranks = append(ranks, m.rank)
	}
	text := fmt.Sprintf("tutti: the GPU team of %s works in the memory of %d GPUs", fault.NameRanks(ranks), t.firstOnGPUs().size())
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
	t.session.comm.Config().Log.Info(text)
}

// candidates returns, for each rank, the ranks with which it may form a team, itself included: those of its GPU's
// host, or else those of its GPU, unless these too are too many.
func (s *session) candidates(offers []offer) [][]int {
	type place struct {
		node        int
		worker, gpu [16]byte
	}
	placesOf := func(rank int) [2]place {
		host := place{node: -1, worker: offers[rank].card.worker}
		if m := s.comm.Member(rank); !m.RemoteGPU {
			host.node = m.Node
		}
		return [2]place{host, {host.node, host.worker, offers[rank].card.gpu}}
	}
	ranksAt := [2]map[place][]int{{}, {}}
	for rank := range offers {
		for i, p := range placesOf(rank) {
			ranksAt[i][p] = append(ranksAt[i][p], rank)
		}
	}
	all := make([][]int, len(offers))
	for rank := range all {
		places := placesOf(rank)
		if all[rank] = ranksAt[0][places[0]]; len(all[rank]) > maxMates {
			all[rank] = ranksAt[1][places[1]]
		}
		if len(all[rank]) > maxMates {
			all[rank] = []int{rank}
		}
	}
	return all
}

// tryReach returns the candidates whose GPU memory this rank can use.
func (s *session) tryReach(offers []offer, candidates []int) (reached crew) {
	for i, rank := range candidates {
		o, able := &offers[rank], s.pairWith(rank) != nil
		if s.device.server != nil {
			able = s.sharesServer(o)
		} else if !able && o.card.gpu == s.device.card.gpu { // which needs no pair to prove it
			g, err := s.reach(o)
			able = err == nil && g.hold.Close() == nil
		}
		if able {
			reached |= 1 << i
		}
	}
	return reached
}

// divide returns each rank's team: the first whose mates it all reaches, and is reached by. Teams are numbered in the
// order of their leaders.
func divide(candidates [][]int, reaches []crew) []int {
	var teams []crew // among their candidates
	teamOf := make([]int, len(candidates))
	for rank, among := range candidates {
		me := slices.Index(among, rank)
		var mutual crew
		for i, other := range among[:me] {
			if reaches[rank].has(i) && reaches[other].has(me) {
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

// enlist fills in the mates.
func (t *team) enlist(offers []offer, teamOf []int) (err error) {
	d, me := t.session.device, t.session.comm.Rank()
	t.sameContext = true
	var gpus [][16]byte
	for rank, o := range offers {
		if teamOf[rank] != teamOf[me] {
			continue
		}
		if rank == me {
			t.me = len(t.mates)
		}
		d.imports.hold(o.card.process)
		gpus = append(gpus, o.card.gpu)
		t.mates, t.processes = append(t.mates, mate{rank, slices.Index(gpus, o.card.gpu)}), append(t.processes, o.card.process)
		t.severalGPUs = t.severalGPUs || o.card.gpu != d.card.gpu
		t.sameContext = t.sameContext && o.card.sameContext(&d.card)
		if d.server == nil && rank != me && t.session.pairWith(rank) == nil && err == nil {
			var g guards
			if g, err = t.session.openGuards(&o); err == nil {
				err = t.session.keepGuards(g)
			}
		}
	}
	return err
}

func (c *card) sameContext(other *card) bool { return c.process == other.process && c.gpu == other.gpu }

func (t *team) close() error {
	err := t.pages.Close()
	if t.peers != nil {
		err = errors.Join(err, t.peers.close())
	}
	for _, p := range t.processes {
		err = errors.Join(err, t.session.device.imports.drop(p))
	}
	return err
}

func (t *team) closeRail() {
	if t.rail != nil {
		_ = t.rail.Close() // its failure is the parent's, whose Close reports it
	}
}
