package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/tutti/tutti/internal/kv/checkpoint"
	"github.com/tutti/tutti/internal/kv/protocol"
)

const (
	// startTime is how long Open waits for servers that are being scheduled, as Join does for ranks.
	startTime = 30 * time.Minute

	// leastPatience is what a worker may need to find a server that has just come up, on a busy host.
	leastPatience = 5 * time.Second
)

// A beginning is what rank 0 tells the others once the servers have restored their shards.
type beginning struct {
	Session string
	Resumed int
	Failure string
	Backups []int // the server of each shard's, if they have any
}

// open links rank 0 to the servers, has it restore them, and then links the others. It ends with a meeting
// at the servers and not with a collective, which a worker that dies right afterwards could still fail.
func (r *remote) open(ctx context.Context) (err error) {
	config := r.comm.Config()
	r.engine, r.channels = r.comm.Engine(), map[*channel]bool{}
	r.route = protocol.Route{Transports: config.Transports, Timeout: config.Timeout, Streams: config.Streams, Peers: max(r.comm.Size(), len(r.config.Servers))}
	for rank := range r.comm.Size() {
		r.members = append(r.members, r.comm.Member(rank))
	}
	if r.network, err = protocol.NewNetwork(r.config.Token, config); err != nil {
		return err
	}
	r.engine.Lock()
	r.scope = r.engine.NewScope(r.probe)
	r.engine.Unlock()
	r.linked, r.unlink = context.WithCancelCause(r.life)
	defer r.failOn(ctx)()

	if r.comm.Rank() == 0 {
		r.beginning.Session = rand.Text()
		if err = r.connect(); err == nil && r.config.Checkpoints != "" {
			err = r.restore(ctx)
		}
		if err != nil {
			r.beginning.Failure = err.Error()
		}
	}
	text, _ := json.Marshal(r.beginning) // it has nothing that could fail
	text, told := r.comm.BroadcastBytes(ctx, text, 0)
	if err = cmp.Or(err, told); err == nil && r.comm.Rank() > 0 {
		if err = json.Unmarshal(text, &r.beginning); r.beginning.Failure != "" {
			err = errors.New(r.beginning.Failure)
		} else if err == nil {
			err = r.connect()
		}
	}
	if err == nil {
		_, err = askAll[any](ctx, r, r.links, protocol.Meet, nil)
	}
	if err == nil && r.config.Checkpoints != "" { // a worker that has another folder of that name does without
		r.unclaim, _ = checkpoint.Folder(r.config.Checkpoints).Join(r.beginning.Session)
	}
	r.opened.Store(err == nil)
	return err
}

// connect links this worker to all servers.
func (r *remote) connect() error {
	ctx, cancel := context.WithTimeout(r.life, startTime)
	defer cancel()
	hosts := make([]protocol.Host, len(r.config.Servers))
	if err := r.eachServer(func(server int) error {
		conn, host, err := r.network.Attend(ctx, r.config.Servers[server], r.route)
		if err != nil {
			return fmt.Errorf("%s %w", r.name(server), err)
		}
		hosts[server] = host
		go r.attend(server, conn)
		return nil
	}); err != nil {
		return err
	}
	if r.comm.Rank() == 0 && r.config.Replicas > 1 {
		r.beginning.Backups = placeBackups(hosts)
	}
	for shard := range hosts {
		l := &link{remote: r, shard: shard, servers: []int{shard}}
		if r.links = append(r.links, l); r.beginning.Backups != nil {
			l.servers = append(l.servers, r.beginning.Backups[shard])
		}
	}
	return r.eachServer(func(server int) error { return r.links[server].open(ctx) })
}

// eachServer runs fn for all side by side. The first error ends the store.
func (r *remote) eachServer(fn func(server int) error) error {
	var running sync.WaitGroup
	for server := range r.config.Servers {
		running.Go(func() {
			if err := fn(server); err != nil {
				r.end(err)
			}
		})
	}
	running.Wait()
	return context.Cause(r.life)
}

// attend keeps a server until this worker leaves its job, and each that takes its place while the store is open.
// It passes their alerts on.
func (r *remote) attend(server int, conn net.Conn) {
	for err := error(nil); err == nil; conn, _, err = r.network.Attend(r.linked, r.config.Servers[server], r.route) {
		own := conn
		stop := context.AfterFunc(r.comm.Life(), func() { own.Close() })
		for shard := uint16(0); binary.Read(own, binary.LittleEndian, &shard) == nil; {
			if r.opened.Load() && int(shard) < len(r.links) {
				r.links[shard].reconsider(server)
			}
		}
		stop()
		own.Close()
	}
}

func (l *link) open(ctx context.Context) error {
	r := l.remote
	conn, err := r.network.Dial(ctx, r.config.Servers[l.shard], r.route)
	if err != nil {
		return fmt.Errorf("%s %w", r.name(l.shard), err)
	}
	c := l.newChannel(l.shard, conn)
	stop := context.AfterFunc(ctx, func() { c.close(context.Cause(ctx)) })
	opened, err := ask[protocol.Opened](c, protocol.Open, l.opening(l.shard))
	if stop(); err == nil && opened.Role == protocol.Primary {
		l.attach(c, opened.Position)
		if conn.Transport == "shm" {
			r.addColocated(opened.Cores)
		}
		r.running.Go(func() { l.run(r.linked, c) })
		return nil
	} else if c.close(cmp.Or(err, errRestarted)); err == nil || err == errRestarted {
		return fmt.Errorf("%v %v", c, c.cause)
	}
	return err
}

// addColocated counts a server on this host, which has so many cores.
func (r *remote) addColocated(cores float64) {
	ranks := r.comm.LocalSize()
	r.engine.Lock()
	defer r.engine.Unlock()
	r.colocated++
	r.oversubscribed = float64(r.colocated+ranks) > cores
}

func (l *link) opening(server int) protocol.Opening {
	r := l.remote
	o := protocol.Opening{Rank: r.comm.Rank(), Shard: l.shard, Home: server == l.shard, Route: r.route, Seen: l.seen, Resumed: r.beginning.Resumed}
	o.Settings = protocol.Settings{
		Session: r.beginning.Session, Workers: r.comm.Size(), Servers: len(r.config.Servers), Sync: r.config.Mode == Sync, Geo: r.config.Mode == Geo,
		Staleness: r.config.Staleness, Codec: r.config.codec(), Checkpoints: checkpoint.Folder(r.config.Checkpoints),
	}
	for _, other := range l.servers {
		if other != server {
			o.Partner = r.config.Servers[other]
		}
	}
	if r.route.Timeout > 0 {
		o.Patience = max(time.Duration(len(l.servers))*r.route.Timeout, leastPatience)
	}
	return o
}

// restore has the servers go back until all have restored the same checkpoint.
func (r *remote) restore(ctx context.Context) error {
	for all := (checkpoint.Restored{Number: math.MaxInt}); ; {
		results, err := askAll[checkpoint.Restored](ctx, r, r.links, protocol.Restore, checkpoint.Choice{UpTo: all.Number})
		if err != nil && all.Damaged != nil {
			return fmt.Errorf("%w; besides, %s", err, all.Damaged[0])
		} else if err != nil {
			return err
		}
		newest := 0
		for _, found := range results {
			all.Number, newest = min(all.Number, found.Number), max(newest, found.Number)
			all.Damaged = append(all.Damaged, found.Damaged...)
		}
		slices.Sort(all.Damaged)
		switch all.Damaged = slices.Compact(all.Damaged); all.Number {
		case newest:
			r.beginning.Resumed = newest
			r.logRestored(all, nil)
			return nil
		case 0:
			return fmt.Errorf("only some servers find a checkpoint in %s; all need one shared folder", r.config.Checkpoints)
		}
	}
}
