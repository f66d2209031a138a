package gpu

import (
	"context"
	"errors"
	"slices"

	"github.com/tutti/tutti/internal/comm"
	"github.com/tutti/tutti/internal/gpu/driver"
)

// maxMates is the most ranks of a team. A set of them fits half a word, and a move among them one launch.
const maxMates = 32

// A team is ranks that can all map each other's GPU memory: those of a host, or else those of one GPU, or else one.
type team struct {
	session     *session
	mates       []mate // by rank; the first is the leader
	me          int    // index into mates
	sameContext bool   // all are in this process and on this GPU
	severalGPUs bool
	pages       *pages
	board       *board
	party       *party // on a server, where the board is not shared

	// Only where there are several teams, and some have more than one rank.
	leaders    *comm.Comm // of use on a leader only
	teamOf     []int      // for each rank, the rank of its leader in leaders
	contiguous bool       // each team's ranks are consecutive

	passes uint64
	missed bool // this mate was no worker in the last pass
	dst    [maxMates]driver.Ptr
	src    [maxMates]driver.Ptr
	space  [2][maxMates]driver.Ptr // for addMoves
}

type mate struct {
	rank    int
	process process
	gpu     int // the index of the first mate on the same GPU
}

// An offer is what a rank tells those with which it may share GPU memory.
type offer struct {
	card  card
	board pagesName
	key   uint64 // of its gate
}

// A reach is how many of its host's ranks a rank can share GPU memory with.
type reach uint8

const (
	reachesNone reach = iota
	reachesOwnGPU
	reachesHost
)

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
		return nil, errors.Join(err, t.close())
	}
	s.mu.Lock()
	s.team = t
	s.mu.Unlock()
	return t, s.pairEarly(ctx)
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
		if s.near(rank) {
			s.device.hold(o.card.process)
			defer s.device.drop(o.card.process)
		}
	}
	reaches, err := allGather(ctx, s.control, s.tryReach(offers))
	if err != nil {
		return err
	}
	teamOf := s.divide(offers, reaches)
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
	if teams := slices.Max(teamOf) + 1; teams > 1 && teams < len(teamOf) {
		t.teamOf, t.contiguous = teamOf, slices.IsSorted(teamOf)
		t.leaders, err = s.data.Split(ctx, min(t.me, 1), 0)
	}
	return err
}

func (s *session) tryReach(offers []offer) reach {
	result, onHost, onGPU := reachesHost, 0, 0
	for rank := range offers {
		if !s.near(rank) || offers[rank].card.worker != s.device.card.worker {
			continue
		}
		limit := reachesOwnGPU
		if onHost++; offers[rank].card.gpu == s.device.card.gpu {
			limit, onGPU = reachesNone, onGPU+1
		}
		if result > limit && (onHost > maxMates || !s.canShare(&offers[rank])) {
			result = limit
		}
	}
	if onGPU > maxMates {
		return reachesNone
	}
	return result
}

// canShare tries to map the GPU and the pages of an offer, whose process must be held.
func (s *session) canShare(o *offer) bool {
	if server := s.device.server; server != nil {
		return o.card.worker == server.Worker() && server.Reach(o.card.ordinal) == nil
	}
	p, err := openPages(o.board)
	return err == nil && p.Close() == nil && s.device.reaches(&o.card)
}

// divide returns each rank's team. Teams are numbered in the order of their leaders.
func (s *session) divide(offers []offer, reaches []reach) []int {
	type host struct { // of a rank's GPU
		node   int
		worker [16]byte
	}
	hostOf := func(rank int) host {
		if m := s.comm.Member(rank); !m.RemoteGPU {
			return host{node: m.Node}
		}
		return host{-1, offers[rank].card.worker}
	}
	least := map[host]reach{}
	for rank, r := range reaches {
		node := hostOf(rank)
		if known, ok := least[node]; !ok || r < known {
			least[node] = r
		}
	}
	type key struct {
		node host
		rank int
		gpu  [16]byte
	}
	numbers, teamOf := map[key]int{}, make([]int, len(offers))
	for rank, o := range offers {
		k := key{node: hostOf(rank)}
		switch least[k.node] {
		case reachesOwnGPU:
			k.gpu = o.card.gpu
		case reachesNone:
			k.rank = rank
		}
		if _, ok := numbers[k]; !ok {
			numbers[k] = len(numbers)
		}
		teamOf[rank] = numbers[k]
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
		d.hold(o.card.process)
		gpus = append(gpus, o.card.gpu)
		t.mates = append(t.mates, mate{rank, o.card.process, slices.Index(gpus, o.card.gpu)})
		t.severalGPUs = t.severalGPUs || o.card.gpu != d.card.gpu
		t.sameContext = t.sameContext && o.card.sameContext(&d.card)
		if d.server == nil {
			err = errors.Join(err, t.session.noteGate(&o))
		}
	}
	return err
}

func (c *card) sameContext(other *card) bool { return c.process == other.process && c.gpu == other.gpu }

func (t *team) close() error {
	err := t.pages.Close()
	for _, m := range t.mates {
		err = errors.Join(err, t.session.device.drop(m.process))
	}
	if t.leaders != nil {
		_ = t.leaders.Close() // its failure is the parent's, whose Close reports it
	}
	return err
}
